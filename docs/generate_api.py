"""Writes api.md from the public signatures and docstrings: `python docs/generate_api.py`.

Signatures are read from the source, because at run time their text differs between Pythons.
"""

import ast
import copy
import enum
import functools
import importlib
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs

PAGE = Path(__file__).with_name("api.md")
PACKAGES = {"reconcilekit": "rk", "reconcilekit.testing": "testing"}
SECTIONS = {
    "runtime": "Reconcilers and the Manager",
    "model": "Resources",
    "api": "Client and errors",
    "cache": "Cache and informers",
    "scheduling": "Results and scheduling",
    "coordination": "Sharding",
    "testing": "Testing",
}
# Their constructors are not public, as the package's docstring says.
MADE_BY_THE_LIBRARY = {
    "Admission",
    "Batch",
    "Cache",
    "Change",
    "Client",
    "Context",
    "Fault",
    "Job",
    "LocalFleet",
    "MemberCluster",
    "Operator",
}
INTRODUCTION = """\
# API reference

<!-- Written by generate_api.py. Edit the docstrings, and run that. -->

Every public name, after `import reconcilekit as rk` and `from reconcilekit import testing`. Times
are in seconds. A class that shows no constructor is one that you subclass, raise, catch or are
given. The pytest fixtures are in [Testing](testing.md#fixtures)."""
WIDTH = 88

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    module: str
    node: ast.stmt
    doc: str


def definitions_in(body: list[ast.stmt], module: str) -> Iterator[tuple[str, Definition]]:
    """What a block defines. The docstring of a variable is the string under it."""
    for node, following in itertools.pairwise([*body, None]):
        match node:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name, Definition(module, node, ast.get_docstring(node) or "")
            case ast.AnnAssign(target) | ast.Assign([target]):
                match following:
                    case ast.Expr(ast.Constant(str(text))):
                        doc = inspect.cleandoc(text)
                    case _:
                        doc = ""
                yield ast.unparse(target), Definition(module, node, doc)


@functools.cache
def definition_of(name: str, module: str) -> Definition | None:
    """Follows imports to where the library defines a name."""
    body = ast.parse(inspect.getsource(importlib.import_module(module))).body
    for node in body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("reconcilekit."):
            for alias in node.names:
                if name == (alias.asname or alias.name):
                    return definition_of(alias.name, node.module)
    return dict(definitions_in(body, module)).get(name)


@functools.cache
def exports() -> dict[str, Definition]:
    return {
        f"{prefix}.{name}": definition_of(name, package)
        for package, prefix in PACKAGES.items()
        for name in sorted(importlib.import_module(package).__all__, key=str.lower)
    }


def is_private_class(definition: Definition | None) -> bool:
    return (
        definition is not None
        and isinstance(definition.node, ast.ClassDef)
        and definition not in exports().values()
    )


def private_bases_of(cls: Definition) -> list[Definition]:
    names = [ast.unparse(base).partition("[")[0] for base in getattr(cls.node, "bases", ())]
    return list(filter(is_private_class, (definition_of(name, cls.module) for name in names)))


class PublicTerms(ast.NodeTransformer):
    """Spells out private aliases and bases, and drops private classes from unions."""

    def __init__(self, module: str) -> None:
        self.module = module

    def visit_Name(self, node: ast.Name) -> ast.expr:
        found = definition_of(node.id, self.module)
        if not found or found in exports().values():
            return node
        value = getattr(found.node, "value", None)
        if value is None or isinstance(value, ast.Call):  # A class, or a TypeVar.
            return node
        if (
            isinstance(found.node, ast.AnnAssign)
            and ast.unparse(found.node.annotation) == "TypeAlias"
        ):
            return ast.Name(annotation_of(value, found.module))
        return PublicTerms(found.module).visit(copy.deepcopy(value))

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return ast.Name(ast.unparse(node).removeprefix("builtins."))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if not is_private_class(base := definition_of(ast.unparse(node.value), self.module)):
            return self.generic_visit(node)
        heirs = [one.node.name for one in exports().values() if base in private_bases_of(one)]
        return ast.Name(" | ".join(f"{heir}[{ast.unparse(node.slice)}]" for heir in heirs))

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        if not isinstance(node.op, ast.BitOr):
            return self.generic_visit(node)
        sides = [
            ast.unparse(self.visit(side))
            for side in (node.left, node.right)
            if not is_private_class(definition_of(ast.unparse(side), self.module))
        ]
        return ast.Name(" | ".join(sides))


def text_of(node: ast.AST, module: str) -> str:
    return ast.unparse(PublicTerms(module).visit(copy.deepcopy(node)))


def annotation_of(node: ast.expr, module: str) -> str:
    quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return text_of(ast.parse(node.value, mode="eval").body if quoted else node, module)


def parameters_of(function: Function, module: str, *, bound: bool) -> list[str]:
    def show(arg: ast.arg, default: ast.expr | None = None) -> str:
        text = f"{arg.arg}: {annotation_of(arg.annotation, module)}" if arg.annotation else arg.arg
        return f"{text} = {text_of(default, module)}" if default else text

    args = function.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(positional) - len(args.defaults)) + args.defaults
    shown = list(map(show, positional, defaults))
    if len(args.posonlyargs) > bound:
        shown.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        shown.append("*" + (show(args.vararg) if args.vararg else ""))
    shown += map(show, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        shown.append("**" + show(args.kwarg))
    return shown[bound:]


def signature(name: str, parameters: list[str], returns: str = "", *, wrap: bool) -> str:
    line = f"{name}({', '.join(parameters)}){returns}"
    if not wrap or len(line) <= WIDTH:
        return line
    return "\n".join([f"{name}(", *(f"    {one}," for one in parameters), f"){returns}"])


def decorators_of(node: ast.stmt) -> set[str]:
    return {ast.unparse(one).rpartition(".")[2] for one in getattr(node, "decorator_list", ())}


def call_of(name: str, definition: Definition, *, member: bool) -> str:
    module, function, _ = definition
    decorators, returns = decorators_of(function), annotation_of(function.returns, module)
    if decorators & {"property", "cached_property"}:
        return f"{name}: {returns}"
    if "asynccontextmanager" in decorators:
        name, returns = f"async with {name}", annotation_of(function.returns.slice, module)
    elif isinstance(function, ast.AsyncFunctionDef):
        name = f"await {name}"
    parameters = parameters_of(function, module, bound=member and "staticmethod" not in decorators)
    return signature(name, parameters, f" -> {returns}", wrap=not member)


def members_of(cls: Definition) -> dict[str, list[Definition]]:
    """A class's members and their overloads, with those that its private bases bring."""
    inherited, members = {}, {}
    for base in private_bases_of(cls):
        inherited |= members_of(base)
    for name, member in definitions_in(cls.node.body, cls.module):
        members.setdefault(name, []).append(member)
    for init in members.get("__init__", ()):
        for target, member in definitions_in(init.node.body, cls.module):
            if target.startswith("self."):
                members.setdefault(target.removeprefix("self."), [member])
    return inherited | members


def public_members_of(cls: Definition) -> dict[str, list[Definition]]:
    """Attributes first, and then methods and properties."""
    public = [one for one in members_of(cls).items() if not one[0].startswith("_")]
    return dict(sorted(public, key=lambda one: isinstance(one[1][-1].node, Function)))


def default_of(field: attrs.Attribute) -> str:
    if isinstance(field.default, attrs.Factory):
        made = field.default.factory()
        return f" = {made!r}" if made in ([], {}) else f" = {type(made).__name__}()"
    if inspect.isfunction(field.default):
        return f" = {field.default.__name__}"
    return "" if field.default is attrs.NOTHING else f" = {field.default!r}"


def constructor_of(cls: type[Any], definition: Definition) -> list[str] | None:
    members = members_of(definition)
    if cls.__name__ in MADE_BY_THE_LIBRARY or issubclass(cls, enum.Enum):
        return None
    if "__init__" in members:
        module, init, _ = members["__init__"][-1]
        return parameters_of(init, module, bound=True)
    if issubclass(cls, tuple):
        return [field_of(name, members) for name in cls._fields]
    if attrs.has(cls):
        fields = [field for field in attrs.fields(cls) if field.init]
        shown = [field_of(one.name, members).lstrip("_") + default_of(one) for one in fields]
        if any(keywords := [field.kw_only for field in fields]):
            shown.insert(keywords.index(True), "*")
        return shown
    return None


def field_of(name: str, members: dict[str, list[Definition]]) -> str:
    module, node, _ = members[name][-1]
    if isinstance(node, ast.AnnAssign):
        return f"{name}: {annotation_of(node.annotation, module)}"
    for init in members.get("__init__", ()):
        for parameter in parameters_of(init.node, init.module, bound=True):
            if parameter.startswith(f"{name}:") and ast.unparse(node.value) == name:
                return parameter.partition(" = ")[0]
    return name


def doc_of(overloads: list[Definition]) -> str:
    return next((one.doc for one in reversed(overloads) if one.doc), "")


def forms_of(cls: type[Any], name: str, members: dict[str, list[Definition]]) -> list[str]:
    """The ways in which a member is read or called."""
    found = members[name]
    module, node, _ = found[-1]
    if isinstance(node, Function):
        on_class = decorators_of(node) & {"classmethod", "staticmethod"}
        label = f"{cls.__name__}.{name}" if on_class else name
        overloads = [one for one in found if "overload" in decorators_of(one.node)] or found[:1]
        return [call_of(label, one, member=True) for one in overloads]
    if node.value and name in dir(cls) and not (attrs.has(cls) or issubclass(cls, enum.Enum)):
        return [f"{field_of(name, members)} = {text_of(node.value, module)}"]
    return [field_of(name, members)]


def class_blocks(name: str, definition: Definition) -> Iterator[str]:
    cls = getattr(importlib.import_module(definition.module), definition.node.name)
    constructor = constructor_of(cls, definition)
    if constructor is not None:
        yield code(signature(name, constructor, wrap=True))
    yield definition.doc
    bases = [one for one in cls.__mro__[1:] if f"rk.{one.__name__}" in exports()]
    if bases:
        yield f"A subclass of {link_to(f'rk.{bases[0].__name__}')}."
    elif issubclass(cls, Exception):
        yield f"A subclass of `{cls.__base__.__name__}`."
    lines, bare = [], []
    for member, found in public_members_of(definition).items():
        forms, doc = forms_of(cls, member, members_of(definition)), " ".join(doc_of(found).split())
        shown = " or ".join(f"`{form}`" for form in forms)
        if doc:
            lines.append(f"- {shown}<br>{doc}")
        elif not any(one.startswith(f"{member}:") for one in constructor or ()):
            bare.append(shown)
    if lines or bare:
        yield "\n".join([f"- {', '.join(bare)}"] * bool(bare) + lines)


def blocks_of(name: str, definition: Definition) -> Iterator[str]:
    module, node, doc = definition
    yield f"### {name}"
    if isinstance(node, ast.ClassDef):
        yield from class_blocks(name, definition)
        return
    if isinstance(node, Function):
        yield code(call_of(name, definition, member=False))
    elif isinstance(node.value, ast.Call):  # An instance of a private class, to be called.
        call = members_of(definition_of(ast.unparse(node.value.func), module))["__call__"][-1]
        parameters = parameters_of(call.node, call.module, bound=True)
        yield code(signature(name, parameters, f" -> {ast.unparse(call.node.returns)}", wrap=True))
    else:
        yield code(f"{name} = {text_of(node.value, module)}")
    yield doc


def code(text: str) -> str:
    return f"```text\n{text}\n```"


def link_to(name: str) -> str:
    # `Resource` and `resource` have one anchor, so GitHub numbers the second.
    repeat = [one for one in exports() if one.lower() == name.lower()].index(name)
    anchor = name.replace(".", "").lower() + (f"-{repeat}" if repeat else "")
    return f"[`{name.partition('.')[2]}`](#{anchor})"


def undocumented() -> list[str]:
    """The public names, methods and properties that have no docstring."""
    missing = [name for name, definition in exports().items() if not definition.doc]
    for name, definition in exports().items():
        if isinstance(definition.node, ast.ClassDef):
            missing += [
                f"{name}.{member}"
                for member, found in public_members_of(definition).items()
                if isinstance(found[-1].node, Function) and not doc_of(found)
            ]
    return missing


def render() -> str:
    sections = {title: [] for title in SECTIONS.values()}
    for name, definition in exports().items():
        sections[SECTIONS[definition.module.split(".")[1]]].append(name)
    rows = [f"| {title} | {', '.join(map(link_to, names))} |" for title, names in sections.items()]
    blocks = [INTRODUCTION, "\n".join(["| Topic | Names |", "|---|---|", *rows])]
    for title, names in sections.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += blocks_of(name, exports()[name])
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
