import json
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap

from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Resource, resource
from reconcilekit.testing import ControlPlane, KubectlError, binaries, servers
from reconcilekit.testing.control_plane import servers_of
from tests.support.waiting import eventually


@resource(group="plane.example.com", version="v1")
class Owner(Resource):
    spec: dict[str, str]


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def live_members(group):
    table = subprocess.check_output(["ps", "-A", "-o", "pgid=,stat="], text=True)
    rows = [line.split() for line in table.splitlines()]
    return [row for row in rows if row[0] == str(group) and not row[1].startswith("Z")]


@pytest.fixture
def assets(control_plane, tmp_path, monkeypatch):
    """A folder like those of envtest, which have no controller manager."""
    folder = tmp_path / "assets"
    folder.mkdir()
    for name in ("etcd", "kube-apiserver", "kubectl"):
        (folder / name).symlink_to(servers_of(control_plane).binaries.etcd.with_name(name))
    monkeypatch.setenv("KUBEBUILDER_ASSETS", str(folder))
    return folder


@pytest.fixture
def temporary_files(tmp_path, monkeypatch):
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_files_are_private(control_plane):
    assert stat.S_IMODE(control_plane.kubeconfig.stat().st_mode) == 0o600
    assert stat.S_IMODE(control_plane.kubeconfig.parent.stat().st_mode) == 0o700


def test_a_failed_kubectl_raises_what_it_said(control_plane):
    with pytest.raises(KubectlError, match='configmaps "absent" not found'):
        control_plane.kubectl("get", "configmap", "absent")


def test_another_user_has_only_what_rbac_grants(control_plane):
    as_bob = ("--kubeconfig", control_plane.kubeconfig_for("bob", groups=["testers"]))
    me = json.loads(control_plane.kubectl(*as_bob, "auth", "whoami", "-o", "json"))
    assert "testers" in me["status"]["userInfo"]["groups"]
    with pytest.raises(KubectlError, match='User "bob" cannot list resource "secrets"'):
        control_plane.kubectl(*as_bob, "get", "secrets")


async def test_children_of_a_kind_just_installed_are_collected_promptly(
    control_plane, client, namespace
):
    await control_plane.install(Owner)
    await control_plane.install(Owner)
    owner = {"apiVersion": "plane.example.com/v1", "kind": "Owner", "name": "owner"}
    manifest = json.dumps(
        {**owner, "metadata": {"name": "owner", "namespace": namespace}, "spec": {}}
    )
    uid = control_plane.kubectl(
        "create", "--validate=false", "-f-", "-o=jsonpath={.metadata.uid}", input=manifest
    )
    metadata = {"name": "child", "namespace": namespace, "ownerReferences": [{**owner, "uid": uid}]}
    await client.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})

    control_plane.kubectl("delete", "owner", "owner", "-n", namespace)

    async def is_gone():
        return await client.get_or_none(V1ConfigMap, "child", namespace=namespace) is None

    await eventually(is_gone, timeout=20)


async def test_ctrl_c_spares_the_servers_and_kill_9_leaves_nothing():
    script = """
import signal, sys
from reconcilekit.testing import ControlPlane

signal.signal(signal.SIGINT, lambda *_: None)
with ControlPlane() as plane:
    print(plane.url, plane.kubeconfig.parent, plane._running.sandbox._watchdog.pid, flush=True)
    input()
    print(plane.kubectl("get", "--raw=/readyz"), flush=True)
    input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as parent:
        url, folder, group = parent.stdout.readline().split()
        os.killpg(parent.pid, signal.SIGINT)  # as a terminal does
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "ok\n"
        assert len(live_members(group)) == 4
        parent.kill()

    await eventually(lambda: not (live_members(group) or Path(folder).exists()))
    assert not is_listening(url)


async def test_it_starts_from_assets_despite_a_taken_port_and_says_what_is_missing(
    assets, monkeypatch, capsys
):
    with socket.create_server(("127.0.0.1", 0)) as rival:
        ports = iter([rival.getsockname()[1]])
        free_port = servers.free_port
        monkeypatch.setattr(servers, "free_port", lambda: next(ports, None) or free_port())
        async with ControlPlane() as plane:
            assert plane.kubectl("get", "--raw=/readyz") == "ok"

    assert "no kube-controller-manager" in capsys.readouterr().err
    assert not is_listening(plane.url)
    assert not plane.kubeconfig.parent.exists()
    with pytest.raises(SetupError, match="not running"):
        plane.kubectl("version")


async def test_a_cancelled_start_leaves_nothing(control_plane, temporary_files):
    async def start():
        async with ControlPlane():
            await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(start)
        await eventually(lambda: list(temporary_files.glob("*/kube-apiserver.log")))
        tasks.cancel_scope.cancel()

    assert not list(temporary_files.iterdir())


def test_a_server_that_cannot_start_is_quoted(assets, temporary_files):
    (assets / "etcd").unlink()
    (assets / "etcd").write_text("#!/bin/sh\necho disk full\nexit 3\n")
    (assets / "etcd").chmod(0o700)
    with pytest.raises(SetupError, match=r"(?s)etcd ended with code 3.*disk full"), ControlPlane():
        pass
    assert not list(temporary_files.iterdir())


def test_assets_that_lack_a_program_are_refused_by_name(assets):
    (assets / "kube-apiserver").unlink()
    with pytest.raises(SetupError, match=r"kube-apiserver.*KUBEBUILDER_ASSETS"), ControlPlane():
        pass


def test_the_version_can_come_from_a_variable(monkeypatch):
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    monkeypatch.setenv("RECONCILEKIT_KUBERNETES_VERSION", "newest")
    with pytest.raises(SetupError, match="'newest' is not a Kubernetes version"), ControlPlane():
        pass


def test_a_missing_extra_is_explained(monkeypatch):
    monkeypatch.setattr(binaries, "find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r'pip install "\.\[local\]"'), ControlPlane():
        pass


def test_a_user_needs_a_running_plane_and_a_list_of_groups(control_plane):
    with pytest.raises(SetupError, match="not running"):
        ControlPlane().kubeconfig_for("somebody")
    with pytest.raises(SetupError, match=r"takes a list: \['admins'\]"):
        control_plane.kubeconfig_for("somebody", groups="admins")
