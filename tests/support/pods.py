"""Installs what `manifests` prints, and runs the operator as its pod: same account, same env."""

import contextlib
import json
import os
import re
import subprocess
import sys
import urllib.request

import yaml

from tests.support.rbac import wait_granted
from tests.support.waiting import eventually


async def install(plane, client, manifests, kubeconfig, *flags):
    """Returns the pod's container, and writes its account to the file `kubeconfig`."""
    documents = list(yaml.safe_load_all(manifests))
    for service in (one for one in documents if one["kind"] == "Service"):
        # Or the API server would dial a cluster IP, which is some other machine's address.
        assert service["spec"].get("externalName") == "localhost"
    # A namespace that enforces "restricted" also warns of a pod template that breaks it.
    plane.kubectl("apply", "--warnings-as-errors", *flags, "-f-", input=manifests)
    (workload,) = (one for one in documents if "template" in one.get("spec", {}))
    pod = workload["spec"]["template"]["spec"]
    account = workload["metadata"]["namespace"], pod["serviceAccountName"]
    await client.create(
        {"apiVersion": "v1", "kind": "Pod", "spec": pod}
        | {"metadata": {"name": "admitted", "namespace": account[0]}}
    )
    for one in documents:
        if "rules" in one:
            await wait_granted(client, account, one["rules"][-1], one["metadata"].get("namespace"))
        elif one["kind"] == "CustomResourceDefinition":
            plane.kubectl("wait", f"crd/{one['metadata']['name']}", "--for=condition=Established")
    write_kubeconfig(plane, account, kubeconfig)
    return pod["containers"][0]


def write_kubeconfig(plane, account, path):
    config = json.loads(plane.kubeconfig.read_text())
    token = plane.kubectl("create", "token", "--namespace", *account).strip()
    config["users"][0]["user"] = {"token": token}
    config["contexts"][0]["context"]["namespace"] = account[0]
    path.write_text(json.dumps(config))


@contextlib.asynccontextmanager
async def running(target, container, kubeconfig, log, *, cwd=None):
    env = {one["name"]: one.get("value", "pod-0") for one in container["env"]}
    assert env["RECONCILEKIT_HTTP"] == f":{container['ports'][0]['containerPort']}"
    env |= {"RECONCILEKIT_HTTP": "127.0.0.1:0", "KUBECONFIG": str(kubeconfig)}
    env |= {"CLOUD_UPDATE_SECONDS": "0"}
    command = [sys.executable, "-m", "reconcilekit", "run", target]
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=cwd, env=os.environ | env, stderr=file) as pod,
    ):
        try:
            await eventually(
                lambda: '"running"' in log.read_text() or pod.poll() is not None, timeout=120
            )
            assert pod.poll() is None
            port = re.search(r'"port": (\d+)', log.read_text())[1]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                direct.open(f"http://127.0.0.1:{port}{container[probe]['httpGet']['path']}").close()
            yield
        finally:
            pod.terminate()
            pod.wait()
            print(log.read_text())
    assert pod.returncode == 0
