"""Holds all that users may rely on against public_api.txt."""

import ast
import inspect
import json
import os
import re
import tomllib
import types
from pathlib import Path
from unittest import mock

import anyio
import attrs
import click
import msgspec
import pytest

import pytest_reconcilekit
import reconcilekit as rk
import reconcilekit.testing
from docs.generate_api import MADE_BY_THE_LIBRARY
from reconcilekit.cli import main, shards
from reconcilekit.runtime.debug import reports, routes
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.runtime.settings import Settings, variable_of
from reconcilekit.testing.harness import Harness
from tests.support.gadgets import Gadget, Noting, gadget, running
from tests.support.members import member_secret
from tests.support.signatures import call_lines, module_lines
from tests.support.waiting import eventually

RECORD = Path(__file__).with_name("public_api.txt")
PROMISE = (
    "The public API is frozen: what works with one release works with every later one. These were "
    "removed or changed. Put them back; a new name may stand beside an old one."
)
REQUEST = (
    "These are new, and once released they must be supported for ever. Make them private, or "
    "record them with: RECORD_API=1 pytest tests/test_public_api.py"
)


def check(section, lines, *, record=RECORD):
    """Recording only ever adds."""
    blocks = (block.splitlines() for block in record.read_text().split("## ")[1:])
    sections = {title: list(filter(None, rest)) for title, *rest in blocks}
    recorded, found = sections.get(section, []), list(dict.fromkeys(lines))
    lost = [f"- {line}" for line in recorded if line not in found]
    new = [f"+ {line}" for line in found if line not in recorded]
    if lost:
        pytest.fail("\n".join([PROMISE, *lost, *new]), pytrace=False)
    if new and not os.environ.get("RECORD_API"):
        pytest.fail("\n".join([REQUEST, *new]), pytrace=False)
    if new:
        sections[section] = found
        texts = ("\n".join([f"## {title}", *rest, ""]) for title, rest in sections.items())
        record.write_text("\n".join(texts))


def test_reconcilekit():
    check("reconcilekit", module_lines(rk, "rk"))


def test_reconcilekit_testing():
    check("reconcilekit.testing", module_lines(reconcilekit.testing, "testing"))


def test_the_docstring_names_the_constructors_that_are_left_out():
    named = re.findall(r"`(?:testing\.)?([A-Z]\w+)`", rk.__doc__)
    assert set(named) == MADE_BY_THE_LIBRARY


def test_the_pytest_plugin():
    fixtures = [
        f"{node.name}: {ast.unparse(decorator)}"
        for node in ast.parse(inspect.getsource(pytest_reconcilekit)).body
        for decorator in getattr(node, "decorator_list", ())
        if not node.name.startswith("_")
    ]
    parser = mock.Mock()
    if add_options := getattr(pytest_reconcilekit, "pytest_addoption", None):
        add_options(parser)
    options = [
        f"option {' '.join(args)}"
        for name, args, _ in parser.mock_calls
        if name.endswith(("addoption", "addini"))
    ]
    bench = Harness(None, "")
    calls = [*call_lines("rk_run", bench.run), *call_lines("rk_reconcile", bench.reconcile)]
    check("pytest", [*fixtures, *options, *calls])


def flag_lines(title, parameter):
    facts = {
        "required": parameter.required,
        "repeatable": parameter.multiple,
        "takes no value": getattr(parameter, "is_flag", False),
        f"default {parameter.default}": type(parameter.default) in (str, int),
        f"or {parameter.envvar}": parameter.envvar,
    }
    told = "".join(f", {fact}" for fact, holds in facts.items() if holds)
    names = [parameter.name.upper()] if isinstance(parameter, click.Argument) else parameter.opts
    yield from (f"{title} {name}{told}" for name in names)
    yield from (f"{title} {names[0]} {one}" for one in getattr(parameter.type, "choices", ()))


def test_the_command_line():
    project = tomllib.loads((RECORD.parent.parent / "pyproject.toml").read_text())["project"]
    lines = [f"script {name}" for name in project["scripts"]]
    lines += [f"plugin {name}" for name in project["entry-points"]["pytest11"]]
    commands = {f"reconcilekit {name}": one for name, one in sorted(main.commands.items())}
    for title, command in ({"reconcilekit": main} | commands).items():
        lines += [title, *(line for one in command.params for line in flag_lines(title, one))]
    check("command line", lines)


def test_the_variables():
    spelt_out = {
        name
        for path in Path(rk.__file__).parent.rglob("*.py")
        for name in re.findall(r'"((?:RECONCILEKIT|KUBEBUILDER)_[A-Z_]+)"', path.read_text())
    }
    check("variables", sorted(spelt_out.union(map(variable_of, attrs.fields_dict(Settings)))))


def json_lines(path, kind):
    match kind:
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield from json_lines(f"{path}.{field.encode_name}", field.type)
        case msgspec.inspect.ListType():
            yield from json_lines(f"{path}[]", kind.item_type)
        case msgspec.inspect.DictType():
            yield from json_lines(f"{path}.*", kind.value_type)
        case msgspec.inspect.UnionType():
            for one in kind.types:
                yield from json_lines(path, one)
        case msgspec.inspect.NoneType():
            yield f"{path}: null"
        case _:
            yield f"{path}: {type(kind).__name__.removesuffix('Type').lower()}"


def test_the_routes_and_their_json():
    application = routes.web.Application()
    application.add_routes(routes.routes_of(runtime_of(rk.Manager()), open_debug=False))
    lines = [f"{one.method} {one.resource.canonical}" for one in application.router.routes()]
    for title, cls in {
        "why ": list[reports.Explanation],
        "top ": reports.Snapshot,
        "shards ": list[shards.ShardGroupReport],
        "clusters ": reports.FleetReport,
    }.items():
        lines += json_lines(title, msgspec.inspect.type_info(cls))
    check("routes and JSON", lines)


class Batches(rk.BatchReconciler[Gadget]):
    name = "batches"

    def batch_key(self, obj):
        return "all"

    async def reconcile_batch(self, batch, ctx): ...


def metric_lines(*managers):
    """Nothing, until every metric has a sample to show its labels."""
    labels = {}
    for family in (family for manager in managers for family in manager.registry.collect()):
        if not family.name.startswith(("process_", "python_")):
            name = family.name + ("_total" if family.type == "counter" else "")
            found = labels.setdefault(f"{name} {family.type}", set())
            found |= {", ".join(sorted(one.labels.keys() - {"le"})) for one in family.samples}
    lines = sorted(f"{title} {{{one}}}" for title, found in labels.items() for one in found)
    return all(labels.values()) and lines


async def test_what_a_running_operator_shows(control_plane, client, namespace, capsys):
    async def fail_and_then_hang(obj, ctx):
        if len(noting.passes) == 1:
            raise OSError("the first pass")
        if len(noting.passes) > 2:
            await anyio.sleep_forever()

    await control_plane.install(Gadget)
    common = {
        "kubeconfig": control_plane.kubeconfig,
        "namespaces": [namespace],
        "lease_namespace": namespace,
    }
    busy = rk.Manager(**common)
    busy.add(noting := Noting(fail_and_then_hang), workers=1)
    busy.add(Batches())
    elected = rk.Manager(**common, leader_election="one")
    await client.create(member_secret(namespace, "broken", "no kubeconfig"))
    fleet = rk.Fleet(namespace=namespace)
    sharded = rk.Manager(**common, sharding=rk.Sharding(group="many"), fleet=fleet)
    for manager in (elected, sharded):
        manager.add(Noting())
    async with running(busy), running(elected), running(sharded):
        for name in "abcd":
            await client.create(gadget(namespace, name))
        await eventually(lambda: len(noting.passes) > 2)
        metrics = await eventually(lambda: metric_lines(busy, elected, sharded))
        probes = {
            "healthz": runtime_of(elected).health(),
            "readyz": runtime_of(elected).readiness(),
        }
    [failure] = (line for line in capsys.readouterr().err.splitlines() if "pass failed" in line)

    check("metrics", metrics)
    check("probes", [f"/{route} {name}" for route, names in probes.items() for name in names])
    check("log fields of a pass", sorted(json.loads(failure)))


def open_(path, *, mode="r"): ...


@pytest.mark.parametrize(
    ("name", "function", "told"),
    [
        ("opened", open_, "is frozen"),
        ("open", lambda file, *, mode="r": None, "is frozen"),
        ("open", lambda path, /, *, mode="r": None, "is frozen"),
        ("open", lambda path, *, mode="w": None, "is frozen"),
        ("open", lambda path, *, mode="r", size: None, "is frozen"),
        ("open", lambda path, *, mode="r", size=0: None, "RECORD_API=1"),
    ],
)
def test_a_planted_change_is_caught(tmp_path, monkeypatch, name, function, told):
    def check_module(**names):
        module = types.SimpleNamespace(__all__=list(names), **names)
        check("module", module_lines(module, "it"), record=record)

    record = tmp_path / "record.txt"
    record.touch()
    monkeypatch.setenv("RECORD_API", "1")
    check_module(open=open_)
    if told != "is frozen":  # A break fails even while recording.
        monkeypatch.delenv("RECORD_API")
    check_module(open=open_)
    with pytest.raises(pytest.fail.Exception, match=told):
        check_module(**{name: function})
