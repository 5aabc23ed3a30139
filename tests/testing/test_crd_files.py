"""An operator on imported classes runs wherever its CRD files are given."""

import json
import subprocess
import sys

import pytest

import reconcilekit as rk
from reconcilekit.testing import ControlPlane
from tests.support.schemas import CONDITION, FREE, TEXT, crd_of, imported, record

STATUS = record(
    conditions={"type": "array", "items": CONDITION}, note=TEXT | {"nullable": True}
) | {FREE: True}
OPERATOR = """
import reconcilekit as rk
from kinds import Thing, ThingStatus

class Things(rk.Reconciler[Thing]):
    async def reconcile(self, thing, ctx):
        thing.status = thing.status or ThingStatus(conditions=[])
        rk.set_condition(thing.status.conditions, "Ready", True, reason="Imported")

manager = rk.Manager()
manager.add(Things())
"""


@pytest.fixture
def folder(tmp_path, namespace):
    (tmp_path / "crds").mkdir()
    crd = crd_of(record(status=STATUS), group=f"{namespace}.example.com")
    crd["metadata"]["resourceVersion"] = "7"  # As kubectl prints it from another cluster.
    (tmp_path / "crds/thing.json").write_text(json.dumps(crd))
    return tmp_path / "crds"


async def test_a_pass_changes_only_what_it_sets(folder, rk_control_plane, rk_client, rk_run):
    kinds = imported(folder.parent / "kinds.py", folder)

    class Things(rk.Reconciler[kinds.Thing]):
        async def reconcile(self, thing, ctx):
            if thing.status:
                rk.set_condition(thing.status.conditions, "Ready", True, reason="Up")
                thing.status.extra_fields["ours"] = 1

    other = {"type": "Other", "status": "True", "lastTransitionTime": "2030-01-02T03:04:05+02:00"}
    async with rk_run(Things(), crds=[folder]) as operator:
        thing = await rk_client.create(kinds.Thing(metadata=rk.ObjectMeta(name="a")))
        status = {"conditions": [other], "note": None, "theirs": {}}
        patch = json.dumps([{"op": "add", "path": "/status", "value": status}])
        where = (f"things.{thing.__resource__.group}", "a", "-n", thing.metadata.namespace)
        rk_control_plane.kubectl(
            "patch", *where, "--subresource=status", "--type=json", "-p", patch
        )
        await operator.wait_for(thing, condition="Ready")
    stored = json.loads(rk_control_plane.kubectl("get", *where, "-o=json"))["status"]
    assert stored["conditions"].pop()["type"] == "Ready"
    assert stored == status | {"ours": 1}


async def test_an_untyped_object_gets_a_condition(folder, namespace, rk_client, rk_run):
    thing = rk.Untyped.of(f"{namespace}.example.com/v1", "Thing")

    class Things(rk.Reconciler[thing]):
        async def reconcile(self, obj, ctx):
            rk.set_condition(obj, "Ready", True, reason="Up")

    async with rk_run(Things(), crds=folder) as operator:
        await rk_client.create(thing(metadata={"name": "a"}))
        found = await operator.wait_for(thing, "a", condition="Ready")
    assert rk.find_condition(found, "Ready")["reason"] == "Up"


async def test_a_deleted_crd_is_installed_again(folder, namespace, control_plane):
    await control_plane.install(crds=folder)
    control_plane.kubectl("delete", "crd", f"things.{namespace}.example.com")
    await control_plane.install(crds=folder)
    assert control_plane.kubectl("get", "crd", f"things.{namespace}.example.com")


async def test_a_refusal_names_the_file(tmp_path, control_plane):
    file = tmp_path / "bad.json"
    file.write_text(json.dumps(crd_of(record(spec={"type": "array"}), group="bad.example.com")))
    with pytest.raises(rk.SetupError, match=r"refused .*bad\.json: .*items"):
        await control_plane.install(crds=file)
    file.write_text(json.dumps(crd_of(record()) | {"spec": {"group": "example.com"}}))
    with pytest.raises(rk.SetupError, match="versions") as refusal:
        await control_plane.install(crds=file)
    assert "STDIN" not in str(refusal.value)
    assert "--validate" not in str(refusal.value)
    with pytest.raises(rk.SetupError, match=r"Cannot read .*gone\.yaml"):
        ControlPlane(crds=[tmp_path / "gone.yaml"])


def test_dev_takes_crd_files(folder):
    home = folder.parent
    kinds = imported(home / "kinds.py", folder)
    (home / "things.py").write_text(OPERATOR)
    (home / "a.json").write_text(
        json.dumps(rk.to_dict(kinds.Thing(metadata=rk.ObjectMeta(name="a"))))
    )
    command = ["dev", "things.py", "--crds=crds", "--apply=a.json", "--exit-when-settled"]
    done = subprocess.run(
        [sys.executable, "-m", "reconcilekit", *command], cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "reason: Imported" in done.stdout
