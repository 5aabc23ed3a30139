"""Writes the module's source."""

import re
from collections.abc import Iterator, Sequence

from reconcilekit.cli.importer.classes import Class, Field
from reconcilekit.cli.importer.kinds import Kind
from reconcilekit.cli.importer.names import EXTRA, attribute_names, camel_case
from reconcilekit.cli.importer.text import INDENT, docstring, fits, literal

_HEAD = '''\
"""Classes for other projects' kinds, made by `reconcilekit import`.

To update them, run that again.
"""

# These rules depend on the schemas' texts, or on a project's own settings.
# ruff: noqa: E501, I001, RUF001, RUF002, RUF009, RUF100
'''
# Left to itself, ruff would split such a line in a way that depends on its settings.
_KEEP = "  # fmt: skip"


def module_source(classes: Sequence[Class]) -> str:
    blocks = ["\n".join(_alias(cls) if cls.choices else _class(cls)) for cls in classes]
    # After imports, ruff wants two blank lines before a class, and one before anything else.
    gap = "\n" if classes[0].choices else "\n\n"
    return "\n".join([_HEAD, *_imports(classes), ""]) + gap + "\n\n\n".join(blocks) + "\n"


def _imports(classes: Sequence[Class]) -> Iterator[str]:
    pieces = {piece for cls in classes for field in cls.fields for piece in field.hint}
    # Not what is in a Literal, which is the schema's text.
    code = " ".join(
        one.partition("Literal[")[0] or "Literal" for one in pieces if isinstance(one, str)
    )
    used = set(re.findall(r"\w+", code))
    used |= {"Any" for cls in classes if _has_extra(cls)}
    used |= {"Literal" for cls in classes if cls.choices}
    if _refers_ahead(classes):
        yield from ("from __future__ import annotations", "")
    if "datetime" in used:
        yield "from datetime import datetime"
    if typing := sorted(used & {"Any", "Literal"}):
        yield f"from typing import {', '.join(typing)}"
    if typing or "datetime" in used:
        yield ""
    if any(not cls.kind and not cls.choices for cls in classes):
        yield from ("import attrs", "")
    yield "import reconcilekit as rk"


def _refers_ahead(classes: Sequence[Class]) -> bool:
    place = {cls: number for number, cls in enumerate(classes)}
    return any(
        isinstance(piece, Class) and place[piece] >= place[cls]
        for cls in classes
        for field in cls.fields
        for piece in field.hint
    )


def _has_extra(cls: Class) -> bool:
    return cls.is_open or any(field.is_nullable for field in cls.fields)


def _alias(cls: Class) -> list[str]:
    if len(cls.choices) == 1:
        return [_kept(f"{cls.name} = Literal[{cls.choices[0]}]")]
    return _bracketed(f"{cls.name} = Literal[", cls.choices, "]")


def _class(cls: Class) -> Iterator[str]:
    if cls.kind:
        yield from _bracketed("@rk.resource(", _options(cls.kind, cls.name), ")")
        yield _kept(f"class {cls.name}(rk.Resource):")
    else:
        yield from ("@attrs.define(kw_only=True)", f"class {cls.name}:")
    yield from docstring(_description(cls))
    names, is_apart = attribute_names(cls), True
    for field in cls.fields:
        text = docstring(field.description)
        yield from [""] * (is_apart or bool(text))
        yield from (*_field(field, names[field.name]), *text)
        is_apart = bool(text)
    if _has_extra(cls):
        yield from ("", f"{INDENT}{EXTRA}: dict[str, Any] = rk.field(factory=dict, extra=True)")
        held = "Fields that the schema does not name, and those" if cls.is_open else "The fields"
        yield from docstring(f"{held} that are null, by their wire names.")


def _options(kind: Kind, name: str) -> list[str]:
    return [
        f"group={literal(kind.group)}",
        f"version={literal(kind.version)}",
        *([f"kind={literal(kind.kind)}"] if kind.kind != name else []),
        f"plural={literal(kind.plural)}",
        *([] if kind.namespaced else ["namespaced=False"]),
        "external=True",
    ]


def _description(cls: Class) -> str:
    if kind := cls.kind:
        return (kind.schema.description or "").strip() or f"A {kind.kind} of {kind.api_version}."
    texts = {use.description.strip() for use in cls.uses}
    # The text of one field would mislead about another that shares the class.
    is_one_thing = len(texts) == 1 or len({use.field for use in cls.uses}) == 1
    if is_one_thing and (text := cls.uses[0].description.strip()):
        # Unless it is the type's own, the field that holds the class has the whole text.
        return text if cls.given_name or cls.uses[0].is_item else text.partition("\n\n")[0]
    places = list(dict.fromkeys(f"`{use.owner.name}.{use.field}`" for use in cls.uses))
    more = f" and {len(places) - 3} more" if len(places) > 3 else ""
    return f"Used in {', '.join(places[:3])}{more}."


def _field(field: Field, attribute: str) -> list[str]:
    hint = "".join(one if isinstance(one, str) else one.name for one in field.hint)
    optional = " | None" if field.is_nullable or not field.is_required else ""
    start = f"{INDENT}{attribute}: {hint}{optional}"
    if camel_case(attribute) == field.name:
        return [_kept(start if field.is_required else f"{start} = None")]
    options = [*([] if field.is_required else ["default=None"]), f"name={literal(field.name)}"]
    return _bracketed(f"{start} = rk.field(", options, ")", indent=INDENT)


def _bracketed(opening: str, items: Sequence[str], closing: str, *, indent: str = "") -> list[str]:
    line = opening + ", ".join(items) + closing
    if fits(line) or not fits(opening):
        return [_kept(line)]
    return [opening, *(f"{indent}{INDENT}{item}," for item in items), indent + closing]


def _kept(line: str) -> str:
    return line if fits(line) else line + _KEEP
