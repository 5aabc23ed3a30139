"""Checks the names of namespaces that a user gives."""

import re
from collections.abc import Iterable

from reconcilekit.model.errors import SetupError


def checked_namespaces(names: Iterable[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    unique = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
    if not unique:
        raise SetupError("The list of namespaces is empty. Name one, or pass None for all of them.")
    for name in unique:
        if not isinstance(name, str) or not re.fullmatch(
            r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name
        ):
            raise SetupError(
                f"{name!r} cannot be a namespace. "
                "Use at most 63 lower-case letters, digits and hyphens."
            )
    return unique
