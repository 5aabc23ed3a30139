"""Holds docs/architecture.md to the code."""

import asyncio
import graphlib
import re
import sys
from pathlib import Path

import grimp

import reconcilekit as rk
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.passes.lifecycle import Observer
from tests.support.gadgets import Gadget, Noting, gadget, running

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGE = Path(rk.__file__).parent
# It ticks by the clock, whether or not anything changes.
BESIDE_IT = {"runtime/watchdog.py"}


async def test_a_change_crosses_just_the_files_that_the_page_lists(
    control_plane, client, namespace
):
    crossed, ended = set(), asyncio.Queue()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE)):
            crossed.add(str(Path(frame.f_code.co_filename).relative_to(PACKAGE)))

    async def act(obj, ctx):
        obj.status.observed_generation = obj.metadata.generation

    class Ending(Observer):
        def pass_ended(self, active):
            ended.put_nowait(active)

    await control_plane.install(Gadget)
    manager = rk.Manager(kubeconfig=control_plane.kubeconfig, namespaces=[namespace])
    manager.add(Noting(act))
    spec_of(manager).observers.append(lambda _: Ending())
    async with running(manager):
        await client.create(gadget(namespace))
        await ended.get()  # The start is over.
        sys.setprofile(note)
        try:
            await client.patch(gadget(namespace), {"spec": {"size": 2}})
            await ended.get()
        finally:
            sys.setprofile(None)

    section = PAGE.partition("## The path of a change")[2].partition("\n## ")[0]
    listed = set(re.findall(r"\(\.\./src/reconcilekit/(.*?\.py)\)", section))
    assert {one for one in crossed if not one.startswith(("api/", "model/"))} - BESIDE_IT == listed
    assert len(listed) <= 15


def test_no_import_goes_in_a_circle():
    graph = grimp.build_graph("reconcilekit", cache_dir=None)
    imports = {one: graph.find_modules_directly_imported_by(one) for one in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_each_class_that_the_page_names_exists():
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    ours = re.sub(r"(?m)^(\|[^|]*\|)[^|]*\|$", r"\1", PAGE)  # Not the column of Go's names.
    names = set(re.findall(r"`([A-Z][a-z]+(?:[A-Z][a-z]+)*)[`.]", ours))
    assert len(names) > 20
    assert [name for name in names if not re.search(rf"(?m)^(class )?{name}\b", source)] == []
