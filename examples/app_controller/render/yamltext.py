"""Reads a tenant's YAML into JSON data, within limits. No error quotes the text."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

import attrs
import yaml

from ..problems import Problem, over_limit
from ..settings import Settings

Fill = Callable[[str, bool], Any]
"""Gives what a string stands for, from its text and whether that is unquoted."""

_MAX_DEPTH = 100
# Files that were joined with `cat` keep theirs.
_BOM = re.compile(rb"(?<=\n)\xef\xbb\xbf")
_SURROGATE_PAIR = re.compile(rb"(?<!\\)(\\+)u((?i:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}))")
_CORE = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_CORE + tag for tag in ("str", "int", "float", "bool", "null", "map", "seq"))}


@attrs.define
class _Size:
    """Of a node, once its aliases and placeholders are expanded."""

    nodes: int = 1
    length: int = 0
    depth: int = 0

    def include(self, child: "_Size") -> None:
        self.nodes += child.nodes
        self.length += child.length
        self.depth = max(self.depth, child.depth + 1)


class YamlReader:
    """All that one reader reads counts against one set of limits."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._total = _Size()

    def documents(self, data: bytes, source: str, *, fill: Fill | None = None) -> list[Any]:
        """The documents that are not empty. `source` names the text in errors.

        If that name ends in .json, escapes and numbers are read as in JSON.
        """
        if len(data) > self.settings.yaml_bytes:
            raise over_limit(f"The size of {source} in bytes", self.settings.yaml_bytes)
        data = _BOM.sub(b"", data)
        if is_json := source.lower().endswith(".json"):
            data = _SURROGATE_PAIR.sub(_as_one_escape, data)
        loader: Any = functools.partial(_JsonLoader if is_json else _Loader, fill=fill)
        try:
            self._measure(data, fill)
            found = list(yaml.load_all(data, loader))
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise _broken(f"{source}{line}", str(error.problem)) from None
        except yaml.YAMLError:
            raise _broken(source, "it is not UTF-8, or has control characters") from None
        except (ValueError, LookupError):
            raise _broken(source, "a value does not fit its type") from None
        return [document for document in found if document is not None]

    def _measure(self, data: bytes, fill: Fill | None) -> None:
        """Goes through the text before anything is built: deep nesting would crash the loader."""
        anchors: dict[str | None, _Size] = {}
        parents: list[tuple[str | None, _Size]] = [(None, _Size())]
        for event in yaml.parse(data, yaml.CSafeLoader):
            if getattr(event, "tag", None) not in _TAGS:
                raise _mistake(event, "found a tag, or a value that starts with ! and is unquoted")
            if isinstance(event, yaml.ScalarEvent):
                size = anchors[event.anchor] = self._count(_scalar_size(event, fill))
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise _mistake(event, "found an alias without a finished anchor")
                size = self._count(anchors[event.anchor])
            elif isinstance(event, yaml.CollectionStartEvent):
                anchors.pop(event.anchor, None)
                parents.append((event.anchor, self._count(_Size())))
                size = _Size(nodes=0)
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, size = parents.pop()
                anchors[anchor] = size
            else:
                continue
            parents[-1][1].include(size)
            if len(parents) + size.depth > _MAX_DEPTH:
                raise over_limit("The depth of the YAML", _MAX_DEPTH)

    def _count(self, size: _Size) -> _Size:
        self._total.include(size)
        if self._total.nodes > self.settings.yaml_nodes:
            raise over_limit("The number of YAML nodes, once expanded,", self.settings.yaml_nodes)
        if self._total.length > self.settings.yaml_bytes:
            raise over_limit("The size of the YAML, once expanded,", self.settings.yaml_bytes)
        return size


def _as_one_escape(pair: re.Match[bytes]) -> bytes:
    """JSON escapes an emoji in two halves, which YAML refuses."""
    backslashes, halves = pair.groups()
    if len(backslashes) % 2 == 0:  # They escape each other.
        return pair[0]
    return backslashes + b"U%08x" % ord(json.loads(b'"\\u%s"' % halves.lower()))


def _scalar_size(event: yaml.ScalarEvent, fill: Fill | None) -> _Size:
    value = fill(event.value, not event.style) if fill else event.value
    if isinstance(value, str):
        return _Size(length=len(value))
    text = json.dumps(value)
    return _Size(nodes=1 + sum(map(text.count, ",:[")), length=len(text))


class _Loader(yaml.CSafeLoader):
    """Builds only what JSON can hold. Keys, dates, `22:22` and `.inf` stay as they are written."""

    def __init__(self, data: bytes, fill: Fill | None) -> None:
        super().__init__(data)
        self.fill = fill

    def construct_document(self, node: Any) -> Any:
        # Otherwise the second of two objects would replace the first, which would be pruned.
        keys = [key for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
        if len(kinds := [key for key in keys if key.value == "kind"]) > 1:
            raise _mistake(kinds[1], "found a second `kind`, so a line of --- may be missing")
        return super().construct_document(node)

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        if not isinstance(node, yaml.MappingNode):
            raise _mistake(node, "expected a mapping")
        self.flatten_mapping(node)
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _mistake(key, "found a key that is not text, as in a chart's {{ }}")
        return {
            self.fill(key.value, False) if self.fill else key.value: self.construct_object(value)
            for key, value in node.value
        }

    def construct_text(self, node: Any) -> Any:
        text = self.construct_scalar(node)
        return self.fill(text, not node.style) if self.fill else text

    def construct_number(self, node: Any) -> Any:
        if ":" in (text := self.construct_scalar(node)):
            return text
        if node.tag == _CORE + "int":
            number = self.construct_yaml_int(node)
            return number if number.bit_length() <= 64 else text
        return value if math.isfinite(value := self.construct_yaml_float(node)) else text


for _tag in ("str", "timestamp", "value", "merge"):
    _Loader.add_constructor(_CORE + _tag, _Loader.construct_text)
for _tag in ("int", "float"):
    _Loader.add_constructor(_CORE + _tag, _Loader.construct_number)
# How helm writes a million. kubectl reads it as a number, and PyYAML only with a dot.
_Loader.add_implicit_resolver(_CORE + "float", re.compile(r"-?[0-9]e[-+][0-9]+$"), "-0123456789")


class _JsonLoader(_Loader):
    """JSON quotes all its text, so a bare `12e45` cannot be a commit's hash."""


_JsonLoader.add_implicit_resolver(_CORE + "float", re.compile(r"-?[0-9.]+[eE][-+]?[0-9]+$"), None)


def _mistake(at: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


def _broken(place: str, problem: str) -> Problem:
    problem = problem.replace("character that cannot start any token", "a tab, or a stray ` @ or %")
    return Problem("InvalidYAML", f"{place}: {problem}. Check the indentation and quotes there.")
