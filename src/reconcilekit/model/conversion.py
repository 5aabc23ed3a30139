"""What `add_conversion` is given, and the checks of that."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from reconcilekit.model.crd import check_same_kind, storage_class
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import require_definition

Converter = Callable[[dict[str, Any]], None]


@attrs.frozen
class Conversion:
    """`up` edits the wire form of a `spoke` into that of its `hub`, and `down` edits it back."""

    spoke: type[Any]
    hub: type[Any]
    up: Converter
    down: Converter


def check_conversion(new: Conversion, earlier: Sequence[Conversion]) -> None:
    """Raises `SetupError` unless it can be added to the earlier ones."""
    spoke, hub = require_definition(new.spoke), require_definition(new.hub)
    for cls in (new.spoke, new.hub):
        if require_definition(cls).external:
            raise SetupError(f"{cls.__name__} is external. Its own project converts it.")
    check_same_kind(new.spoke, new.hub)
    _check_converter("up", new.up)
    _check_converter("down", new.down)
    of_kind = [one for one in earlier if require_definition(one.hub).crd_name == hub.crd_name]
    if of_kind and (first := of_kind[0].hub) is not new.hub:
        raise SetupError(
            f"All versions of {hub.kind} convert through one hub, which is {first.__name__}. "
            f"Give that as the second class, not {new.hub.__name__}."
        )
    known = [new.hub, *(one.spoke for one in of_kind)]
    if any(require_definition(cls).version == spoke.version for cls in known):
        raise SetupError(
            f"{hub.kind} has a class for {spoke.version} already. "
            f"Give {new.spoke.__name__} a version= of its own, and add it once."
        )
    storage_class([*known, new.spoke])


def _check_converter(name: str, function: Converter) -> None:
    try:
        inspect.signature(function).bind({})
        if not inspect.iscoroutinefunction(function):
            return
    except TypeError:
        pass
    except ValueError:
        return  # Some built-in functions have no signature.
    raise SetupError(f"{name}= takes a plain function, not an async one: def {name}(wire) -> None")
