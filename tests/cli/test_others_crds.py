"""No command replaces another project's CRD without a word."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import reconcilekit as rk
from tests.support.foreign import foreign_crd

ROOT = Path(__file__).parents[2]
TYPES = """
import attrs
import reconcilekit as rk

@rk.resource(group="ours.example.com", version="v1")
class Site(rk.Resource):
    pass

@attrs.define
class Status:
    note: str = ""
    more: {more} | None = None

@rk.resource(group="{group}", version="v1", {options})
class Certificate(rk.Resource):
    status: Status = attrs.Factory(Status)
"""
WATCHING = """
class Sites(rk.Reconciler[Site]):
    owns = (Certificate,)
    async def reconcile(self, site, ctx): ...

manager = rk.Manager()
manager.add(Sites())
"""
RECONCILING = """
class Certificates(rk.Reconciler[Certificate]):
    async def reconcile(self, certificate, ctx):
        certificate.status.note = "seen"

manager.add(Certificates())
"""
# It makes the class contain itself.
NO_CRD_CAN_SAY = 'list["Status"]'
PRINTING = pytest.mark.parametrize("command", ["crds", "manifests --image=a"])


def cli(*args, cwd):
    command = [sys.executable, "-m", "reconcilekit", *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def run(tmp_path):
    def run(command, code, *, options="", group="theirs.example.com", more="str"):
        source = TYPES.format(options=options, group=group, more=more) + code
        (tmp_path / "sites.py").write_text(source)
        done = cli(*command.split(), "sites.py", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done

    return run


def kinds_in(done):
    documents = yaml.safe_load_all(done.stdout)
    crds = [one for one in documents if one["kind"] == "CustomResourceDefinition"]
    return [one["spec"]["names"]["kind"] for one in crds]


@PRINTING
def test_an_external_class_gets_no_crd(run, command):
    done = run(command, WATCHING, options="external=True", more=NO_CRD_CAN_SAY)
    assert (kinds_in(done), done.stderr) == (["Site"], "")


@PRINTING
def test_the_crd_of_a_kind_that_is_not_reconciled_is_warned_of(run, command):
    done = run(command, WATCHING)
    assert kinds_in(done) == ["Site", "Certificate"]
    [warning] = done.stderr.splitlines()
    assert "certificates.theirs.example.com" in warning
    assert "external=True" in warning


def test_the_crd_of_a_protected_group_is_warned_of_even_if_reconciled(run):
    assert "external=True" in run("crds", WATCHING + RECONCILING, group="a.k8s.io").stderr


@pytest.mark.parametrize(
    ("command", "code", "options"),
    [
        ("crds", "", ""),
        ("crds", WATCHING, "external=False"),
        ("manifests --image=a --no-crds", WATCHING, ""),
        ("manifests --image=a --mode=cluster", WATCHING + RECONCILING, "namespaced=False"),
    ],
    ids=["no manager", "said to be ours", "not printed", "reconciled in another mode"],
)
def test_there_is_no_warning_without_a_doubt(run, command, code, options):
    assert run(command, code, options=options).stderr == ""


@pytest.mark.parametrize("example", ["examples/website.py", "examples.app_controller.main"])
def test_the_examples_print_no_warning(example):
    done = cli("manifests", example, "--image=a", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_external_class_that_is_reconciled_may_write_its_status(run):
    code = WATCHING + RECONCILING
    done = run("manifests --image=a", code, options="external=True", more=NO_CRD_CAN_SAY)
    rules = [rule for one in yaml.safe_load_all(done.stdout) for rule in one.get("rules", ())]
    resources = {name for rule in rules if "patch" in rule["verbs"] for name in rule["resources"]}
    assert "certificates/status" in resources
    assert "sites/status" not in resources


def test_crds_says_so_if_every_class_is_external(tmp_path):
    source = TYPES.format(options="external=True", group="a.example.com", more="str")
    (tmp_path / "views.py").write_text(source + "del Site")
    done = cli("crds", "views.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "is external" in done.stderr


def test_external_takes_only_a_boolean():
    with pytest.raises(rk.SetupError, match="True or False"):
        rk.resource(group="a.b", version="v1", external="no")(type("A", (rk.Resource,), {}))


def test_dev_keeps_the_crd_among_its_samples(run, tmp_path):
    group = "theirs.k8s.io"
    sample = {"apiVersion": f"{group}/v1", "kind": "Certificate", "metadata": {"name": "a"}}
    (tmp_path / "a.json").write_text(json.dumps(sample | {"spec": {"issuer": "acme"}}))
    (tmp_path / "b.json").write_text(json.dumps(foreign_crd(group)))
    command = "dev --apply=a.json --apply=b.json --exit-when-settled"
    # kubectl would refuse the sample's `issuer` under the CRD of the class.
    assert "note: seen" in run(command, WATCHING + RECONCILING, group=group).stdout
