"""`rk_run` and `dev` wire webhooks with no setting."""

import json
import re
import subprocess
import sys

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta

import reconcilekit as rk
from tests.support import kettles
from tests.test_docs import ROOT


class Stamp(rk.Webhook[V1ConfigMap]):
    async def mutate(self, obj, request):
        obj.data = {**(obj.data or {}), "stamped": "yes"}

    async def validate(self, obj, request):
        if "bad" in obj.data:
            raise rk.Denied("is bad", field="data.bad")


def config_map(namespace=None, **data):
    return V1ConfigMap(metadata=V1ObjectMeta(generate_name="c-", namespace=namespace), data=data)


async def test_webhooks_hold_from_the_first_write_of_the_block_to_the_last(rk_run, rk_client):
    manager = rk.Manager()
    manager.add_webhook(Stamp())
    for _ in range(5):
        async with rk_run(manager):
            with pytest.raises(rk.ApiError, match="is bad"):
                await rk_client.create(config_map(bad="1"))
            assert (await rk_client.create(config_map())).data == {"stamped": "yes"}
        assert (await rk_client.create(config_map(bad="1"))).data == {"bad": "1"}


async def test_only_the_tests_namespace_is_reviewed(rk_run, rk_client, rk_control_plane):
    manager, other = rk.Manager(), rk_control_plane.create_namespace()
    manager.add_webhook(Stamp())
    async with rk_run(manager):
        assert (await rk_client.create(config_map(other, bad="1"))).data == {"bad": "1"}
    async with rk_run(manager, all_namespaces=True):
        assert (await rk_client.create(config_map(other))).data == {"stamped": "yes"}


async def test_conversions_hold_from_the_first_write_of_each_run(rk_run, rk_client):
    for litres in (1, 2, 3):
        async with rk_run(kettles.manager) as operator:
            metadata, spec = V1ObjectMeta(name="old"), kettles.KettleSpecV1(litres=litres)
            await rk_client.apply(kettles.KettleV1(metadata=metadata, spec=spec))
            await operator.settle()
            assert (await rk_client.get(kettles.Kettle, "old")).status.seen == litres


def dev(tmp_path, litres):
    sample = {"apiVersion": f"{kettles.GROUP}/v1", "kind": "Kettle", "metadata": {"name": "old"}}
    (file := tmp_path / "sample.yaml").write_text(json.dumps(sample | {"spec": {"litres": litres}}))
    command = ["dev", kettles.__name__, f"--apply={file}", "--exit-when-settled"]
    return subprocess.run(
        [sys.executable, "-m", "reconcilekit", *command],
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_dev_converts_its_samples(tmp_path):
    done = dev(tmp_path, 7)
    assert done.returncode == 0, done.stderr
    assert "seen: 7" in done.stdout


def test_dev_names_the_sample_that_a_webhook_denies(tmp_path):
    done = dev(tmp_path, -1)
    assert done.returncode == 1
    assert re.search(r"sample\.yaml.*spec\.volume.*cannot be negative", done.stderr, re.DOTALL)
    assert "Traceback" not in done.stderr


def test_dev_names_the_extra_if_cryptography_is_missing():
    script = (
        "import sys; sys.modules['cryptography'] = None\n"
        "from reconcilekit.cli.commands import main\n"
        "main(['dev', 'tests.support.kettles', '--exit-when-settled'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs the `local` extra (missing: cryptography)" in done.stderr
    assert "Traceback" not in done.stderr
