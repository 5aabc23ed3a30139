"""The controller as it is run: by the README's commands, in several modes, and sharded."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import attrs
import yaml

import reconcilekit as rk
from examples.app_controller.hosts import Hosts
from examples.app_controller.main import new_manager
from examples.app_controller.resources import Package, PackageRepository
from examples.app_controller.settings import PREFIX, Settings
from tests.app_controller.tenants import (
    API_VERSION,
    Tenant,
    config_map,
    inline,
    manifest,
    vanishes,
)
from tests.app_controller.test_packages import package
from tests.support.gadgets import running
from tests.support.rbac import grant, kubeconfig_of
from tests.support.replicas import Replica
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
README = (ROOT / "examples/app_controller/README.md").read_text(encoding="utf-8")
RECONCILEKIT = sys.executable, "-m", "reconcilekit"
MODULE = "examples.app_controller.main"


def test_the_readmes_one_command_deploys_the_samples():
    arguments = shlex.split(re.search(r"&& reconcilekit (dev .*)", README)[1])
    output = subprocess.check_output(
        [*RECONCILEKIT, *arguments, "--exit-when-settled"], cwd=ROOT, text=True
    )
    assert re.search(r"/hello +True +ReconcileSucceeded", output)
    assert re.search(r"/banner +True +ReconcileSucceeded +1\.2\.0", output)


def test_the_files_that_the_image_copies_are_enough_for_its_entry_point(tmp_path):
    dockerfile = (ROOT / "examples/app_controller/Dockerfile").read_text(encoding="utf-8")
    for line in re.findall(r"^COPY (.*)", dockerfile, re.MULTILINE):
        *sources, destination = line.split()
        folder = tmp_path / destination.strip("/")
        folder.mkdir(parents=True)
        for source in map(ROOT.joinpath, sources):
            copy = partial(shutil.copytree, dirs_exist_ok=True) if source.is_dir() else shutil.copy
            copy(source, folder)
    *_, module = json.loads(re.search(r"^ENTRYPOINT (.*)", dockerfile, re.MULTILINE)[1])
    workdir = tmp_path / re.search(r"^WORKDIR /(.*)", dockerfile, re.MULTILINE)[1]
    script = Path(sys.executable).with_name("reconcilekit")
    assert b"kind: App\n" in subprocess.check_output([script, "crds", module], cwd=workdir)


async def test_the_readmes_app_is_valid(tenant):
    app = yaml.safe_load(re.search(r"```yaml\n(.*?)```", README, re.DOTALL)[1])
    stored = await tenant.put(app)
    assert stored["spec"]["fetch"] == [app["spec"]["fetch"][0] | {"path": ""}]
    await tenant.client.delete(stored)


def test_the_readme_states_each_setting():
    stated = dict(re.findall(r"^\| `([A-Z_]+)` \| ([\d,]*)", README, re.MULTILINE))
    assert stated.keys() == {field.name.upper() for field in attrs.fields(Settings)}
    variables = {PREFIX + name: text.replace(",", "") for name, text in stated.items()}
    read = Settings.from_environment(variables)
    assert read == Settings(source_hosts=read.source_hosts, cluster_hosts=read.cluster_hosts)


@contextlib.asynccontextmanager
async def process(client, control_plane, account, *flags):
    """Runs with the RBAC that `reconcilekit manifests` gives for these flags, and no more."""
    command = [*RECONCILEKIT, "manifests", MODULE, "--image=unused", "--no-crds", *flags]
    for obj in yaml.safe_load_all(subprocess.check_output(command, cwd=ROOT)):
        if obj["kind"] in ("Role", "ClusterRole"):
            await grant(client, account, obj["rules"], namespace=obj["metadata"].get("namespace"))
    kubeconfig = kubeconfig_of(control_plane, account)
    command = [*RECONCILEKIT, "run", MODULE, f"--kubeconfig={kubeconfig}", *flags]
    with subprocess.Popen(command, cwd=ROOT) as controller:
        try:
            yield
        finally:
            controller.terminate()
    assert controller.returncode == 0


async def test_one_cluster_process_and_two_namespace_processes_with_least_permissions(
    client, control_plane, namespace, tenant, neighbour
):
    def start(name, *flags):
        return process(client, control_plane, (namespace, name), *flags)

    def can(name, *action):
        user = f"--as=system:serviceaccount:{namespace}:{name}"
        return bool(
            re.search(
                action[0], control_plane.kubectl("auth", "can-i", "--list", user, *action[1:])
            )
        )

    async def publish(*versions):
        spec = {"fetch": [inline(*(package(namespace, version) for version in versions))]}
        await client.apply(manifest(API_VERSION, "PackageRepository", namespace, spec=spec))

    unserved = await Tenant.create(client)
    async with (
        start("packages", "--mode=cluster"),
        start("one", "--mode=namespace", f"--namespace={tenant.name}"),
        start("two", "--mode=namespace", f"--namespace={neighbour.name}"),
    ):
        for one in (unserved, tenant, neighbour):
            await one.put_secret("values", colour=f"colour: {one.name}")
            values_from = [{"secretRef": {"name": "values"}}]
            await one.submit(packageRef={"refName": namespace}, valuesFrom=values_from)
        for version in ("1.0.0", "1.1.0"):
            await publish(version)
            for one in (tenant, neighbour):
                await one.sees("installed", version=version, colour=one.name)
        assert await unserved.data("installed") is None

        await tenant.refused("NotOwned", inline(config_map("installed")), name="rival")
        assert "NotOwned" in await tenant.all_that_it_is_told()
        await tenant.remove("rival")  # Or its next retry would make the ConfigMap again.
        await tenant.sees("installed", version="1.1.0", colour=tenant.name)
        await tenant.remove()
        assert await tenant.data("installed") is None
        await client.delete(PackageRepository, namespace)
        await vanishes(client, PackageRepository, namespace)
        assert await client.get_or_none(Package, f"{namespace}.1.1.0") is None

    assert can("one", "secrets|impersonate", f"--namespace={tenant.name}")
    assert not can("one", "secrets|impersonate", f"--namespace={neighbour.name}")
    assert not can("packages", "secrets|impersonate", f"--namespace={tenant.name}")


async def test_every_shard_follows_the_quotas(client, control_plane, tenant, server):
    def replica(identity):
        return new_manager(
            Settings(source_hosts=Hosts(server.url)),
            kubeconfig=control_plane.kubeconfig,
            mode="namespace",
            namespaces=[tenant.name],
            # By object, so that one tenant is on both.
            sharding=rk.Sharding(group="apps", by=rk.by_object),
            identity=identity,
            lease_namespace=tenant.name,
            lease_duration=4,
        )

    async def set_quota(workers):
        spec = {"maxWorkers": workers}
        await client.apply(manifest(API_VERSION, "TenantQuota", tenant.name, spec=spec))

    await set_quota(1)
    async with running(replica("one")) as one, running(replica("two")) as two:
        await eventually(lambda: len(Replica(one, None).slots) == len(Replica(two, None).slots) > 0)
        for number in range(30):
            source = {"http": {"url": f"{server.url}/hang", "sha256": "0" * 64}}
            await tenant.submit(source, name=f"app{number}")
        await eventually(lambda: server.hanging == 2)
        await set_quota(2)
        await eventually(lambda: server.hanging == 4)


def test_it_installs_with_pip_and_runs_from_outside_the_checkout(tmp_path):
    folder = re.search(r"pip install \. (\S+)", README)[1]
    install = "-m", "pip", "install", "--no-deps", f"--target={tmp_path}/site", folder
    subprocess.run([sys.executable, *install], cwd=ROOT, check=True)
    module = re.search(r"^reconcilekit run (\S+)", README, re.MULTILINE)[1]
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}/site{os.pathsep}{ROOT}/src"}
    crds = subprocess.check_output([*RECONCILEKIT, "crds", module], cwd=tmp_path, env=variables)
    assert b"kind: App\n" in crds


async def test_the_samples_let_a_tenants_user_make_apps_there_and_nowhere_else(
    control_plane, tenant, neighbour
):
    def sample(name, namespace):
        text = (ROOT / "examples/app_controller/samples" / name).read_text(encoding="utf-8")
        return list(yaml.safe_load_all(re.sub(r"(?m): shop$", f": {namespace}", text)))

    for obj in sample("tenant.yaml", tenant.name):
        await tenant.client.apply(obj)
    kubeconfig = control_plane.kubeconfig_for("somebody", groups=["shop-team"])
    async with rk.Client.connect(kubeconfig=kubeconfig) as user:

        async def creates(namespace):
            with contextlib.suppress(rk.Forbidden):
                return await user.create(*sample("app.yaml", namespace), dry_run=True)

        await eventually(lambda: creates(tenant.name))
        assert not await creates(neighbour.name)
