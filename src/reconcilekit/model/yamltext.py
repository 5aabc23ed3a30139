"""Reads and writes the YAML that kubectl reads."""

import math
import re
from typing import Any

import yaml

from reconcilekit.model.errors import SetupError

# The bare words that are text to PyYAML, and a boolean or a number to kubectl.
_NOT_TEXT = {
    "bool": r"[yYnN]",
    "int": r"[-+]?0o[0-7]+",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
}
_HELM_ACTION = re.compile(rb"\{\{-? *(if|with|range|include|toYaml|\.Values|\.Release)\b")


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Reads YAML as kubectl does: dates, a bare `=` and the likes of `12:30` stay text.

    libyaml's parser takes tabs where kubectl does. Its composer would crash on deep nesting.
    """

    def __init__(self, data: bytes | str) -> None:
        yaml.CSafeLoader.__init__(self, data)
        yaml.composer.Composer.__init__(self)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        if ":" in node.value:  # PyYAML would read it in base 60.
            return node.value
        number = yaml.CSafeLoader.yaml_constructors[node.tag](self, node)
        has_overflowed = abs(number) == math.inf and node.value[-1].isdigit()
        return node.value if has_overflowed else number

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Makes each key text, as JSON has it. In a dict, `yes` and `1` would be one key."""
        super().flatten_mapping(node)
        node.value = [(self._as_text(key), value) for key, value in node.value]

    def _as_text(self, key: yaml.Node) -> yaml.Node:
        if key.tag.rpartition(":")[2] not in _NOT_TEXT:
            return key
        value = self.construct_object(key)
        text = value if isinstance(value, str) else str(value).lower().removesuffix(".0")
        return yaml.ScalarNode("tag:yaml.org,2002:str", text)


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)
for _tag, _pattern in _NOT_TEXT.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"{_pattern}$"), None)
_Loader.bool_values = {**_Loader.bool_values, "y": True, "n": False}


class _ManifestLoader(_Loader):
    """Refuses two objects without a line of `---`, where the second would replace the first."""

    def construct_document(self, node: yaml.Node) -> Any:
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        for key in [key for key, _ in pairs if key.value == "kind"][1:]:
            problem = "a second `kind` in one document, so a line of --- may be missing above it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_document(node)


def load_manifests(data: bytes, *, source: str) -> list[Any]:
    """Like `load_documents`, for a file of objects."""
    try:
        return _load(data, _ManifestLoader, source)
    except SetupError as error:
        if _HELM_ACTION.search(data):
            raise SetupError(f"{error} If it is a Helm template, render it first.") from None
        raise


def load_documents(data: bytes | str, *, source: str) -> list[Any]:
    """The documents in `data` that are not empty. `source` names it in errors."""
    return _load(data, _Loader, source)


def _load(data: bytes | str, loader: type[_Loader], source: str) -> list[Any]:
    try:
        return [doc for doc in yaml.load_all(data, loader) if doc is not None]
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(
            f"{source}{line}: broken YAML: {error.problem}. Check the indentation and quotes there."
        ) from None
    except (ValueError, LookupError):
        raise SetupError(
            f"{source}: a value does not fit its YAML type. Remove its !!tag, or put it in quotes."
        ) from None
    except RecursionError:
        raise SetupError(f"{source}: the YAML is nested too deeply. Flatten it.") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(
            f"{source}: not YAML text at byte {error.position}: {error.reason}. Save it as UTF-8."
        ) from None


class _Dumper(yaml.SafeDumper):
    """Writes YAML without anchors, and quotes all text that kubectl could misread."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # kubectl reads more bare words as booleans or numbers than PyYAML does: y, n, 1e3, 0o7.
        is_ambiguous = data.lower() in ("y", "n") or data.startswith(tuple("+-.0123456789"))
        style = '"' if is_ambiguous else "|" if "\n" in data else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_documents(documents: list[Any]) -> bytes:
    return yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, encoding="utf-8"
    )
