"""Runs the code of every page. As a script, this file runs one page in a process of its own."""

import ast
import asyncio
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import anyio
import pytest

import reconcilekit as rk
from reconcilekit.cli.crds import crds_of
from reconcilekit.model.yamltext import load_documents
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.crds import install_crds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    """Each block's text, after enough blank lines to keep the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, block.start(1)) + block[1]


@pytest.fixture(scope="module")
def plane():
    """Not the shared one: pages choose their own names, and watch all namespaces."""
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def remove_custom_resources(plane):
    yield
    crds = plane.kubectl("get", "crd", "-o=jsonpath={.items[*].metadata.name}").split()
    if crds:
        found = plane.kubectl("get", ",".join(crds), "--all-namespaces", "-o=json")
        if any(obj["metadata"].get("finalizers") for obj in json.loads(found)["items"]):
            release = '{"metadata": {"finalizers": null}}'
            plane.kubectl("patch", "-f-", "--type=merge", "-p", release, input=found)
        plane.kubectl("delete", "crd", "--all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page, "python"))], ids=lambda page: page.name
)
@pytest.mark.usefixtures("remove_custom_resources")
def test_the_code_on_a_page_runs(page, plane, tmp_path):
    done = subprocess.run(
        [sys.executable, "-P", __file__, page, plane._binaries.kubectl],
        cwd=tmp_path,
        env={**os.environ, "KUBECONFIG": str(plane.kubeconfig), "KUBECACHEDIR": str(tmp_path)},
        timeout=120,
    )
    assert done.returncode == 0


def import_page(page):
    body = [node for block in blocks(page, "python") for node in ast.parse(block, page).body]
    code = compile(ast.Module(body, []), page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    module = sys.modules["page"] = types.ModuleType("page")
    if awaiting := eval(code, vars(module)):
        asyncio.run(awaiting)
    return module


def objects_on(page):
    return [
        document
        for block in blocks(page, "yaml")
        for document in load_documents(block, source=str(page))
        if isinstance(document, dict) and {"apiVersion", "kind", "metadata"} <= document.keys()
    ]


async def settle(manager):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(manager.serve)
        await manager.wait_settled()
        assert not manager.failures(), manager.failures()
        manager.stop()


def run_page(page, kubectl_path):
    def kubectl(*args, **options):
        return subprocess.check_output([kubectl_path, *args], text=True, **options)

    module = import_page(page)
    if isinstance(manager := getattr(module, "manager", None), rk.Manager):
        if crds := crds_of(module):
            install_crds(kubectl, crds)
        for obj in objects_on(page):
            kubectl("apply", "-f-", input=json.dumps(obj))
        asyncio.run(settle(manager))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2])
