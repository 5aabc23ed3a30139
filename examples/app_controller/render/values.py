"""Merges an App's values."""

import functools
from typing import Any

import reconcilekit as rk

from ..fetch.local import ConfigMap, Secret, read_keys
from ..problems import Problem
from ..resources import AppSpec
from ..settings import Settings
from .unsupported import refuse_sops, refuse_ytt
from .yamltext import YamlReader

Values = dict[str, Any]


async def read_values(
    spec: AppSpec, defaults: Values | None, ctx: rk.Context, settings: Settings
) -> Values:
    """Later ones win: the Package's defaults, each of `valuesFrom`, then `values`."""
    reader, layers = YamlReader(settings), [defaults or {}]
    for entry in spec.values_from:
        for kind, reference in ((ConfigMap, entry.config_map_ref), (Secret, entry.secret_ref)):
            if reference:
                keys = await read_keys(ctx, kind, reference.name, only=reference.key)
                for key in sorted(keys):
                    source = f"{kind.kind} {reference.name}, key {key}"
                    layers += await ctx.run_blocking(parse_values, keys[key], source, reader)
    return functools.reduce(merge, [*layers, spec.values or {}])


def parse_values(data: bytes, source: str, reader: YamlReader) -> list[Values]:
    refuse_ytt(data, source, reader.settings)
    documents = reader.documents(data, source)
    refuse_sops(documents, source)
    if not all(isinstance(document, dict) for document in documents):
        raise Problem("InvalidValues", f"{source} must be YAML with lines such as `name: value`.")
    return documents


def merge(base: Values, over: Values) -> Values:
    """As in Helm: mappings are merged, and all else is replaced."""
    merged = dict(base)
    for key, value in over.items():
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_mappings else value
    return merged
