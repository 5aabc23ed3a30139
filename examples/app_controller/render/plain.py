"""Renders plain YAML, in which `$(values.a.b)` stands for a value.

Values are put into the parsed strings, so no value's text is ever read as YAML.
"""

import json
import re
from typing import Any

import attrs

from ..fetch.files import Files
from ..problems import Problem, over_limit
from ..settings import Settings
from .manifests import Manifest, manifests_in
from .values import Values
from .yamltext import YamlReader

_SUFFIXES = (".yaml", ".yml", ".json")
_PLACEHOLDER = re.compile(r"(\$?)\$\(values\.([\w.-]+)\)")


def render_plain(files: Files, values: Values | None, settings: Settings) -> list[Manifest]:
    """With `values=None`, placeholders are left as they are."""
    reader = YamlReader(settings)
    manifests: list[Manifest] = []
    for path in sorted(filter(_is_manifest_file, files)):
        fill = None if values is None else _Filler(values, path, settings.yaml_bytes)
        manifests += manifests_in(reader.documents(files[path], path, fill=fill), path)
    return manifests


def _is_manifest_file(path: str) -> bool:
    # Hidden files belong to editors, archivers and CI.
    return path.lower().endswith(_SUFFIXES) and "/." not in f"/{path}"


@attrs.frozen
class _Filler:
    values: Values = attrs.field(repr=False)
    source: str
    limit: int

    def __call__(self, text: str, is_unquoted: bool) -> Any:
        if "$(values." not in text:
            return text
        whole = _PLACEHOLDER.fullmatch(text)
        if whole and is_unquoted and not whole[1]:
            return self._look_up(whole[2])
        length = 0

        def replace(match: re.Match[str]) -> str:
            nonlocal length
            value = match[0][1:] if match[1] else self._look_up(match[2])
            piece = value if isinstance(value, str) else json.dumps(value)
            if (length := length + len(piece)) > self.limit:
                raise over_limit("The size of the YAML, once expanded,", self.limit)
            return piece

        return _PLACEHOLDER.sub(replace, text)

    def _look_up(self, path: str) -> Any:
        value: Any = self.values
        for key in path.split("."):
            if not isinstance(value, dict) or key not in value:
                raise Problem(
                    "InvalidValues",
                    f"{self.source} uses the value {path}. Set it in values or valuesFrom.",
                )
            value = value[key]
        return value
