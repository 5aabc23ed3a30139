"""The example as its reader meets it: under `reconcilekit dev`, driven with real kubectl."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import eventually

ROOT = Path(__file__).parents[1]
DEV = ("dev", "examples/website.py", "--apply", "examples/website.yaml")


def website(name, html="hi"):
    return json.dumps(
        {
            "apiVersion": "example.com/v1",
            "kind": "Website",
            "metadata": {"name": name},
            "spec": {"html": html},
        }
    )


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl in a shell that was given the line which `dev` prints."""
    folder = tmp_path_factory.mktemp("website")
    with subprocess.Popen(
        [sys.executable, "-m", "reconcilekit", *DEV],
        cwd=ROOT,
        env={**os.environ, "TMPDIR": str(folder)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as dev:
        exports = next(line for line in dev.stderr if "export KUBECONFIG=" in line).strip()

        def run(command, *, stdin=""):
            done = subprocess.run(
                f"{exports}; kubectl --cache-dir={folder}/cache {command}",
                shell=True,
                input=stdin,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        with subprocess.Popen(["cat"], stdin=dev.stderr):  # a full pipe would block its logging
            yield run
            os.killpg(dev.pid, signal.SIGINT)  # Ctrl-C
    assert dev.returncode == 0
    assert not list(folder.glob("reconcilekit-*"))


def create(kubectl, name):
    kubectl("apply -f -", stdin=website(name))
    kubectl(f"wait website/{name} --for=condition=Applied")


async def test_the_sample_shows_its_columns_and_events(kubectl):
    kubectl("wait website/hello --for=condition=Applied")
    header, row = (line.split() for line in kubectl("get website hello").splitlines())
    assert header[:5] == ["NAME", "REPLICAS", "APPLIED", "AVAILABLE", "URL"]
    assert row[:5] == ["hello", "2", "True", "False", "http://hello.default.svc"]
    await eventually(lambda: "Applied generation 1" in kubectl("describe website hello"))


def test_an_edit_has_reached_the_children_when_kubectl_wait_returns(kubectl):
    create(kubectl, "edited")
    kubectl("apply -f -", stdin=website("edited", "new"))
    kubectl("wait website/edited --for=condition=Applied")
    assert json.loads(kubectl("get configmap edited -o json"))["data"] == {"index.html": "new"}


async def test_children_that_are_edited_or_deleted_are_restored(kubectl):
    create(kubectl, "restored")
    kubectl("scale deployment/restored --replicas=7")
    kubectl("wait deployment/restored --for=jsonpath={.spec.replicas}=1")
    kubectl("delete service/restored --wait=false")
    await eventually(lambda: kubectl("get service/restored --ignore-not-found"))


def test_available_follows_the_deployment(kubectl):
    create(kubectl, "running")
    kubectl("wait website/running --for=condition=Available=False")
    counts = (
        "observedGeneration",
        "replicas",
        "updatedReplicas",
        "readyReplicas",
        "availableReplicas",
    )
    status = json.dumps({"status": dict.fromkeys(counts, 1)})
    kubectl(f"patch deployment/running --subresource=status -p '{status}'")
    kubectl("wait website/running --for=condition=Available")


async def test_a_site_that_is_taken_offline_loses_its_service(kubectl):
    create(kubectl, "offline")

    kubectl(f"patch website/offline --type=merge -p '{json.dumps({'spec': {'serve': False}})}'")

    await eventually(lambda: not kubectl("get service/offline --ignore-not-found"))
    assert kubectl("get deployment/offline")


def test_a_name_that_no_service_can_have_is_reported_and_can_still_be_deleted(kubectl):
    kubectl("apply -f -", stdin=website("with.dot"))
    kubectl("wait website/with.dot --for=condition=Applied=False")
    kubectl("delete website/with.dot --timeout=30s")


async def test_deleting_a_website_removes_its_children_and_only_its_directory_entry(kubectl):
    def directory():
        return json.loads(kubectl("get configmap website-directory -o json"))["data"]

    create(kubectl, "deleted")
    assert "default.deleted" in directory()

    kubectl("delete website/deleted --timeout=30s")

    assert "default.deleted" not in directory()
    assert "default.hello" in directory()
    children = "configmap/deleted deployment/deleted service/deleted"
    await eventually(lambda: not kubectl(f"get {children} --ignore-not-found"))


def test_run_as_a_script_it_exits_0_on_sigterm(control_plane, namespace):
    crds = [sys.executable, "-m", "reconcilekit", "crds", "examples/website.py"]
    control_plane.kubectl("apply", "-f-", input=subprocess.check_output(crds, cwd=ROOT, text=True))
    control_plane.kubectl("wait", "crd/websites.example.com", "--for=condition=Established")
    variables = {"KUBECONFIG": str(control_plane.kubeconfig), "RECONCILEKIT_NAMESPACE": namespace}

    with subprocess.Popen(
        [sys.executable, "examples/website.py"], cwd=ROOT, env={**os.environ, **variables}
    ) as operator:
        try:
            control_plane.kubectl("apply", "-n", namespace, "-f-", input=website("site"))
            control_plane.kubectl(
                "wait", "-n", namespace, "website/site", "--for=condition=Applied"
            )
        finally:
            operator.terminate()
    assert operator.returncode == 0
