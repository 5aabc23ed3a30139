"""`dev --cluster`: one real process with a member, and the mistakes that need none."""

import contextlib
import io
import json
import os
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

import reconcilekit as rk
from reconcilekit.cli import main
from reconcilekit.cli.dev import Options, access, parse_clusters
from reconcilekit.cli.dev.environment import Environment
from reconcilekit.cli.dev.running import _prepare_fleet
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.settings import Settings
from tests.cli.dev.test_reload import lamp, start  # noqa: F401

EXAMPLES = Path(__file__).parents[3] / "examples"
LAMPS = """
@attrs.define
class LampSpec:
    act: str = ""

@rk.resource(group="dev.example.com", version="v1")
class Lamp(rk.Resource):
    spec: LampSpec

class LampReconciler(rk.Reconciler[Lamp]):
    permissions = ()

    async def reconcile(self, lamp, ctx):
        await ctx.client.list(rk.Untyped.of("v1", "Secret"), namespace="default")

manager.add(LampReconciler(), in_fleet=True)
"""


async def test_a_member_gets_copies_samples_crds_and_rbac_and_goes_with_ctrl_c(start):  # noqa: F811
    samples = (EXAMPLES / "config_copy.yaml").read_text().replace("{}", "{region: eu}")
    files = {
        "copies.py": (EXAMPLES / "config_copy.py").read_text() + LAMPS,
        "home.yaml": samples.replace("metadata:\n", "metadata:\n  namespace: shop\n"),
        "lamp.yaml": lamp("a"),
    }
    flags = "--cluster=paris:region=eu", "--apply=home.yaml", "--apply-in-fleet=lamp.yaml", "--rbac"
    dev = start(files, "copies.py", *flags)
    await dev.says(r"(?s)\A(?=.*apply ConfigMap/limits@paris)(?=.*Lamp default/a@paris .*failed)")
    assert "record clusters, apply ConfigMap/limits@paris" in dev.output
    assert "--context paris" in dev.output
    permission = await dev.says(r"rk\.Permission\(.*\)")
    assert permission == 'rk.Permission("secrets", verbs=["list"], in_fleet=True)'

    # Neither the user's choice of context nor a label is undone by a reload, or misleads it.
    dev.kubectl("-n fleet label secret paris tier=edge")
    dev.kubectl("config use-context paris")
    old = LAMPS[LAMPS.index("    act: str") : LAMPS.index("permissions = ()") + 16]
    new = old.replace("    act:", "    watts: int = 0\n    act:").replace("()", f"({permission},)")
    dev.edit("copies.py", old, new)
    await dev.says(r"(?s)Installed the CRD lamps.*Lamp default/a@paris +initial +settled")
    assert "created" in dev.kubectl("apply -f-", lamp("b", watts=5))
    assert "100" in dev.kubectl("-n shop get configmap limits -o jsonpath={.data}")
    assert dev.kubectl("get crd -o name").count("example.com") == 1
    labels = "--context local -n fleet get secret paris -o jsonpath={.metadata.labels}"
    assert json.loads(dev.kubectl(labels)).items() >= {"region": "eu", "tier": "edge"}.items()

    assert [Path(one).name for one in dev.processes().values()].count("etcd") == 2
    os.killpg(dev.process.pid, signal.SIGINT)
    assert dev.process.wait(30) == 0
    await dev.leaves_nothing()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cluster=Paris"], "cannot name a cluster"),
        (["--cluster="], "cannot name a cluster"),
        (["--cluster=local"], "context of the home cluster"),
        (["--cluster=paris:eu"], "paris:region=eu"),
        (["--cluster=paris,region=eu"], "paris:region=eu"),
        (["--cluster=paris:a b=c"], "not a label key"),
        (["--cluster=paris:a=1,a=2"], "only once"),
        (["--cluster=paris", "--cluster=paris:a=1"], "only once"),
        (["--apply-in-fleet=a.yaml"], "needs a member"),
    ],
)
def test_a_mistake_is_told_before_anything_starts(flags, words):
    result = CliRunner().invoke(main, ["dev", str(EXAMPLES / "config_copy.py"), *flags])
    assert result.exit_code
    assert words in result.output
    assert "Starting" not in result.output


class Provider:
    async def clusters(self, home):
        yield []


@pytest.fixture
def prepare(control_plane, monkeypatch):
    """Does for a fleet what a run does, with the shared plane as home and as every member."""
    environment = "reconcilekit.cli.dev.environment"
    monkeypatch.setattr(f"{environment}.ControlPlane", lambda: control_plane)
    monkeypatch.setattr(f"{environment}.running_together", contextlib.nullcontext)

    def prepare(fleet, *clusters):
        spec = spec_of(rk.Manager(fleet=fleet))
        options = Options(target="it.py", flags=Settings(), clusters=parse_clusters(clusters))
        environment = Environment(options, Screen())
        with contextlib.redirect_stderr(said := io.StringIO()), environment.running():
            plan = _prepare_fleet(options, spec, Settings(), environment)
            environment.install(plan.member, plan)
            environment.apply_samples()
        return spec.fleet, said.getvalue()

    return prepare


def test_clusters_without_a_fleet_are_an_error(prepare):
    with pytest.raises(rk.SetupError, match=r"it\.py has no fleet\. Leave --cluster out"):
        prepare(None, "paris")


def test_a_fleet_without_clusters_gets_a_hint(prepare, namespace):
    assert "add --cluster NAME" in prepare(rk.Fleet(namespace=namespace))[1]
    fleet, said = prepare(own := rk.Fleet(provider=Provider()))
    assert fleet is own
    assert "provider names the members" in said


def test_clusters_replace_a_provider_and_the_selector_still_counts(prepare, namespace, monkeypatch):
    monkeypatch.setattr("reconcilekit.cli.dev.running.SECRETS_FOR_A_PROVIDER", namespace)
    fleet, said = prepare(rk.Fleet(provider=Provider(), selector="a=b"), "paris:a=b", "ohio")
    assert (fleet.provider, fleet.namespace) == (None, namespace)
    assert "provider is not called" in said
    assert "leaves ohio out" in said
    assert "leaves paris out" not in said


def test_what_a_reconciler_in_the_fleet_lacks_at_home_is_said_to_be_for_home():
    said = f'User "{access.USER}" cannot get resource "pods" in API group "" at the cluster scope.'
    assert "in_fleet=False)" in access.with_way_out(said, [], runs_in_fleet=True)
