"""Runs the code of every page, and follows its links. As a script, this file runs one page."""

import ast
import asyncio
import collections
import functools
import itertools
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import anyio
import pytest
from markdown_it import MarkdownIt

import reconcilekit as rk
from reconcilekit.cli.manifests import crds_of
from reconcilekit.model.yamltext import load_documents
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.testing import ControlPlane
from reconcilekit.testing.control_plane import servers_of
from reconcilekit.testing.crds import install_crds
from reconcilekit.testing.loopback import wire

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
LINKING_PAGES = [*PAGES, ROOT / "benchmarks/README.md", *sorted(ROOT.glob("examples/**/*.md"))]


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
        [sys.executable, "-P", __file__, page, servers_of(plane).binaries.kubectl],
        cwd=tmp_path,
        env={**os.environ, "KUBECONFIG": str(plane.kubeconfig), "KUBECACHEDIR": str(tmp_path)},
        timeout=120,
    )
    assert done.returncode == 0


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def links_on(page):
    spans = (span for token in tokens_of(page) for span in token.children or ())
    return [link for span in spans if (link := span.attrGet("href") or span.attrGet("src"))]


@functools.cache
def anchors_on(page):
    """As GitHub makes them from the headings. It numbers a repeated one."""
    anchors, seen = set(), collections.Counter()
    for opening, heading in itertools.pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
            seen[anchor] += 1
    return anchors


def target_of(link, page):
    path = unquote(urlsplit(link).path)
    return (page.parent / path).resolve() if path else page


def broken_links_on(page):
    def resolves(link):
        target, anchor = target_of(link, page), urlsplit(link).fragment
        return target.exists() and (not anchor or anchor in anchors_on(target))

    return [link for link in links_on(page) if not urlsplit(link).scheme and not resolves(link)]


@pytest.mark.parametrize("page", LINKING_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_on_a_page_resolve(page):
    assert broken_links_on(page) == []


def test_a_missing_file_image_or_anchor_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Why `top`?\n\n# Why top\n\n[a](#why-top) [b](page.md#why-top-1) `[c](code.md)`\n\n"
        "| [d](gone.md) | ![e](gone.svg) | [f](page.md#why) |\n|---|---|---|\n"
    )
    assert broken_links_on(page) == ["gone.md", "gone.svg", "page.md#why"]


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {target_of(link, readme) for link in links_on(readme)} == {readme}


def test_the_readme_shows_the_operator_that_its_command_runs():
    [shown] = blocks(ROOT / "README.md", "python")
    assert shown.strip() == (ROOT / "examples/widget.py").read_text(encoding="utf-8").strip()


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
        if (runtime := runtime_of(manager)).spec.has_webhooks:
            plane = types.SimpleNamespace(kubeconfig=Path(os.environ["KUBECONFIG"]))
            runtime.spec.settings = wire(plane, runtime).over(runtime.spec.settings)
        asyncio.run(settle(manager))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2])
