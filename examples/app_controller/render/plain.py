"""Renders plain YAML, in which `$(values.a.b)` stands for a value.

Values are put into the parsed strings, so no value's text is ever read as YAML.
"""

import json
import re
from typing import Any

import attrs

from ..fetch.files import MANIFEST_SUFFIXES, Files
from ..problems import Problem, over_limit
from ..settings import Settings
from .manifests import Manifest, manifests_in
from .unsupported import refuse_other_tools, refuse_sops, refuse_ytt
from .values import Values
from .yamltext import YamlReader

_PLACEHOLDER = re.compile(r"(\$?)\$\(values\.([\w.-]+)\)")


def render_plain(files: Files, values: Values | None, settings: Settings) -> list[Manifest]:
    """With `values=None`, placeholders are left as they are."""
    reader = YamlReader(settings)
    manifests: list[Manifest] = []
    # Hidden files belong to editors, archivers and CI.
    paths = sorted(path for path in files if "/." not in f"/{path}")
    refuse_other_tools(paths)
    for path in (path for path in paths if path.lower().endswith(MANIFEST_SUFFIXES)):
        fill = None if values is None else _Filler(values, path, settings.yaml_bytes)
        refuse_ytt(files[path], path, settings)
        documents = reader.documents(files[path], path, fill=fill)
        refuse_sops(documents, path)
        manifests += manifests_in(documents, path)
    return manifests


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
