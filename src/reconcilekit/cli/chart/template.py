"""Writes an object as a Helm template: its YAML, with actions where values go."""

import math
import re
from collections.abc import Mapping
from typing import Any

import attrs
import yaml

from reconcilekit.model.yamltext import dump_documents

# Helm removes this from what it has rendered.
_ERASED = "<no value>"
_MARK = "ReconcilekitAction"
_MARKED_LINE = re.compile(rf"^([ -]*)(?:(.*): )?{_MARK}(\d+)(?:: null)?$", re.MULTILINE)


@attrs.frozen
class Inline:
    """Template text that stands for a scalar."""

    text: str


@attrs.frozen
class Block:
    """A field that holds what `pipeline` gives, and is left out if that is empty."""

    pipeline: str


@attrs.frozen
class More:
    """As an item of a list, or a key of a mapping: adds what `pipeline` gives to the others."""

    pipeline: str


def template_of(manifest: dict[str, Any], words: Mapping[str, str]) -> str:
    """Each key of `words`, wherever a value holds it, becomes its action. Other text stays text."""
    actions: list[Inline | Block | More] = []

    def marked(node: Any) -> Any:
        if isinstance(node, str) and any(word in node for word in (*words, _ERASED)):
            node = Inline(quoted(node, words))
        if isinstance(node, Inline | Block | More):
            actions.append(node)
            return f"{_MARK}{len(actions) - 1}"
        if isinstance(node, dict):
            return {
                marked(key) if isinstance(key, More) else key: marked(value)
                for key, value in node.items()
            }
        return list(map(marked, node)) if isinstance(node, list) else node

    text = _escaped(dump_documents([marked(manifest)]).decode())
    return _MARKED_LINE.sub(lambda line: _line(line[1], line[2], actions[int(line[3])]), text)


def quoted(text: str, words: Mapping[str, str]) -> str:
    """In quotes, since a namespace can be named `123` or `true`."""
    scalar = yaml.safe_dump(text, default_style='"', width=math.inf, allow_unicode=True).strip()
    scalar = _escaped(scalar).replace(_ERASED, rf"\x3c{_ERASED[1:]}")
    for word, action in words.items():
        scalar = scalar.replace(word, action)
    return scalar


def _escaped(text: str) -> str:
    return text.replace("{{", '{{ "{{" }}')


def _line(lead: str, key: str | None, action: Inline | Block | More) -> str:
    """`lead` is the line's indentation, with the dash of a list's item."""
    if isinstance(action, Inline):
        return f"{lead}{action.text}" if key is None else f"{lead}{key}: {action.text}"
    depth = len(lead) - len(lead.lstrip())
    if isinstance(action, Block):
        lines = [f"{key}:", f"  {{{{- toYaml . | nindent {depth + 2} }}}}"]
    else:
        lines = [f"{{{{- toYaml . | nindent {depth} }}}}"]
    lines = [f"{{{{- with {action.pipeline} }}}}", *lines, "{{- end }}"]
    return "\n".join(" " * depth + line for line in lines)
