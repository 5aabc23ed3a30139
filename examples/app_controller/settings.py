"""What the administrator decides. Each field is a variable, such as APP_CONTROLLER_WORKERS."""

import difflib
import math
from collections.abc import Mapping
from typing import Any, Self

import attrs

import reconcilekit as rk

from .hosts import Hosts

PREFIX = "APP_CONTROLLER_"
MIB = 2**20


@attrs.frozen(kw_only=True)
class Settings:
    source_hosts: Hosts = attrs.Factory(Hosts)
    cluster_hosts: Hosts = attrs.Factory(Hosts)

    workers: int = 64
    # A new App takes five requests in a row, which is a second on a saturated API server. With
    # fewer workers, a tenant that makes a few Apps a second would then queue behind itself.
    tenant_workers: int = 10
    remote_clients: int = 64

    min_sync_seconds: float = 30
    run_seconds: float = 120
    fetch_seconds: float = 30
    helm_seconds: float = 15
    cluster_seconds: float = 5

    download_bytes: int = 16 * MIB
    unpacked_bytes: int = 32 * MIB
    entries: int = 5000
    yaml_bytes: int = 8 * MIB
    yaml_nodes: int = 250_000
    objects: int = 1000
    program_memory_bytes: int = 512 * MIB
    cache_bytes: int = 64 * MIB

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> Self:
        fields = {PREFIX + field.name.upper(): field for field in attrs.fields(cls)}
        for name in variables.keys() - fields.keys():
            # Not every unknown one: a Service named app-controller adds variables of its own.
            if meant := difflib.get_close_matches(name, fields, n=1, cutoff=0.93):
                raise rk.SetupError(f"There is no setting {name}. Rename it to {meant[0]}.")
        given = {name: text for name, text in variables.items() if name in fields and text}
        return cls(
            **{
                fields[name].name: _parse(name, text, fields[name].type)
                for name, text in given.items()
            }
        )


def _parse(name: str, text: str, kind: Any) -> Any:
    if kind is Hosts:
        return Hosts(text)
    try:
        if 0 < (number := kind(text)) < math.inf:
            return number
    except ValueError:
        pass
    wanted = "whole number" if kind is int else "number"
    raise rk.SetupError(f"{name} is {text!r}. Set it to a positive {wanted}.")
