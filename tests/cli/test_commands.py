import json
import os
import socket
import subprocess
import sys

import pytest
import yaml

GADGETS = """
import attrs
import reconcilekit as rk

@attrs.define
class GadgetSpec:
    broken: bool = False
    answer: str = "y"

@attrs.define
class GadgetStatus:
    seen: str = ""

@rk.resource(group="cli.example.com", version="v1")
class Gadget(rk.Resource):
    spec: GadgetSpec
    status: GadgetStatus = attrs.Factory(GadgetStatus)

class GadgetReconciler(rk.Reconciler[Gadget]):
    async def reconcile(self, gadget, ctx):
        if gadget.spec.broken:
            raise rk.TerminalError("it is broken")
        async with rk.Client.connect() as own:
            found = await own.get(Gadget, gadget.metadata.name, namespace=gadget.metadata.namespace)
        gadget.status.seen = f"in {found.metadata.namespace}"

manager = rk.Manager()
manager.add(GadgetReconciler())
"""


def gadget(name, spec, **metadata):
    return {
        "apiVersion": "cli.example.com/v1",
        "kind": "Gadget",
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "gadgets.py").write_text(GADGETS)
    (tmp_path / "tmp").mkdir()

    def run(*args, **variables):
        return subprocess.run(
            [sys.executable, "-P", "-m", "reconcilekit", *args],
            cwd=tmp_path,
            env={
                **os.environ,
                "KUBECONFIG": str(tmp_path / "no-kubeconfig"),
                "TMPDIR": str(tmp_path / "tmp"),
                **variables,
            },
            capture_output=True,
            text=True,
        )

    yield run
    assert not list((tmp_path / "tmp").glob("reconcilekit-*"))


@pytest.fixture
def dead_kubeconfig(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        server = f"https://127.0.0.1:{reserved.getsockname()[1]}"
        config = {
            "clusters": [{"name": "mine", "cluster": {"server": server}}],
            "contexts": [{"name": "mine", "context": {"cluster": "mine"}}],
            "current-context": "mine",
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield tmp_path / "kubeconfig"


def assert_refused(done, *words):
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert done.stderr.count("Error: ") == 1, done.stderr
    for word in words:
        assert word in done.stderr


def test_help_does_not_import_kubernetes_asyncio(cli):
    done = cli("--help", PYTHONPROFILEIMPORTTIME="1")
    assert "crds" in done.stdout
    assert "click" in done.stderr
    assert "kubernetes_asyncio" not in done.stderr


@pytest.mark.parametrize("target", ["gadgets", "operator.py"])
def test_crds_takes_a_module_or_a_file_of_any_name(cli, tmp_path, target):
    (tmp_path / "operator.py").write_text("from gadgets import manager")
    done = cli("crds", target)
    assert [crd["metadata"]["name"] for crd in yaml.safe_load_all(done.stdout)] == [
        "gadgets.cli.example.com"
    ]
    assert 'default: "y"' in done.stdout  # kubectl reads a bare y as true


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run", "absent.module"], ["no file or module absent.module"]),
        (["run", "gadgets.py"], ["no-kubeconfig"]),
        (["run", "gadgets.py", "--selector", "a in b"], ["a in b"]),
        (["dev", "absent.py"], ["no file or module absent.py"]),
        (["dev", "gadgets.py", "--apply", "absent.yaml"], ["Cannot read absent.yaml"]),
        (["dev", "gadgets.py", "--apply", "broken.yaml"], ["broken.yaml, line 2"]),
    ],
)
def test_bad_arguments_get_one_message_before_anything_starts(cli, tmp_path, args, words):
    (tmp_path / "broken.yaml").write_text("kind: Gadget\n\tspec: {}\n")
    done = cli(*args)
    assert_refused(done, *words)
    assert "Starting" not in done.stderr


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", ["no rk.Manager named `manager`"]),
        (GADGETS + "manager.run()", ['__name__ == "__main__"']),
        (GADGETS.replace("async def", "def").replace("async with", "with").replace("await", ""),
         ["GadgetReconciler", "async"]),
    ],
    ids=["no manager", "runs on import", "not async"],
)  # fmt: skip
def test_a_mistaken_operator_gets_one_message(cli, tmp_path, source, words):
    (tmp_path / "mistaken.py").write_text(source)
    assert_refused(cli("run", "mistaken.py"), *words)


def test_an_exception_on_import_shows_only_the_users_frames(cli, tmp_path):
    (tmp_path / "raises.py").write_text("\nimport not_installed\n")
    done = cli("run", "raises")
    assert done.returncode == 1
    assert 'raises.py", line 2' in done.stderr
    assert done.stderr.count('File "') == 1


def test_a_server_that_is_down_is_named(cli, dead_kubeconfig):
    assert_refused(cli("run", "gadgets.py", "--kubeconfig", dead_kubeconfig), "https://127.0.0.1:")


def test_a_missing_crd_comes_with_the_command_that_installs_it(cli, control_plane):
    done = cli(
        "run",
        "gadgets.py",
        f"--kubeconfig={control_plane.kubeconfig}",
        "--context=",
        RECONCILEKIT_KUBECONFIG="beaten-by-the-flag",
        RECONCILEKIT_CONTEXT="beaten-by-the-flag",
    )
    assert_refused(done, "reconcilekit crds gadgets.py | kubectl apply -f -")


def test_a_missing_permission_is_named_by_verb_and_resource(cli, control_plane, tmp_path):
    (tmp_path / "secrets_operator.py").write_text(
        GADGETS.replace("Reconciler[Gadget]", 'Reconciler[rk.Untyped.of("v1", "Secret")]')
    )
    kubeconfig = str(control_plane.kubeconfig_for("nobody"))
    done = cli("run", "secrets_operator.py", RECONCILEKIT_KUBECONFIG=kubeconfig)
    assert_refused(done, "list", "secrets")


def test_dev_shows_what_settled_and_what_fails_and_ignores_the_users_cluster(
    cli, tmp_path, dead_kubeconfig
):
    (tmp_path / "mine.py").write_text(
        GADGETS.replace("Manager()", f"Manager(kubeconfig='{dead_kubeconfig}', context='mine')")
        + "import os; assert os.environ['KUBECONFIG'] != os.environ['MINE']"
    )
    samples = [gadget("good", {}), gadget("bad", {"broken": True}, namespace="other")]
    samples.append({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}})
    (tmp_path / "samples.yaml").write_text(yaml.safe_dump_all(samples))
    before = dead_kubeconfig.read_bytes()

    done = cli(
        *("dev", "mine.py", "--apply=samples.yaml", "--exit-when-settled", "-nteam", "-nother"),
        **dict.fromkeys(("KUBECONFIG", "RECONCILEKIT_KUBECONFIG", "MINE"), str(dead_kubeconfig)),
        RECONCILEKIT_CONTEXT="mine",
    )

    assert "seen: in team" in done.stdout, done.stderr
    assert done.returncode == 1
    assert "other/bad" in done.stderr.partition("Still failing:")[2]
    assert dead_kubeconfig.read_bytes() == before


def test_dev_names_the_sample_and_field_that_the_server_refuses(cli, tmp_path):
    (tmp_path / "typo.yaml").write_text(yaml.safe_dump(gadget("typo", {"borken": True})))
    assert_refused(cli("dev", "gadgets.py", "--apply", "typo.yaml"), "typo.yaml", "spec.borken")
