"""Status conditions, as `kubectl wait --for=condition=...` reads them."""

# ruff: noqa: A002

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any, Protocol, TypeVar, overload

import attrs

from reconcilekit.model.fields import wire_name
from reconcilekit.model.untyped import Untyped

_TYPE = (
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?"
    r"(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$"
)
_REASON = r"^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"
_MAX_TYPE = 316
_MAX_REASON = 1024
_MAX_MESSAGE = 32768
_STATUS_TEXT = {True: "True", False: "False", None: "Unknown"}

# The limits of metav1.Condition. Less is required, so that any controller can add its own.
CONDITION_SCHEMA: dict[str, Any] = {
    "type": "object",
    "required": ["type", "status"],
    "properties": {
        "type": {"type": "string", "maxLength": _MAX_TYPE, "pattern": _TYPE},
        "status": {"type": "string", "enum": list(_STATUS_TEXT.values())},
        "reason": {"type": "string", "maxLength": _MAX_REASON, "pattern": _REASON},
        "message": {"type": "string", "maxLength": _MAX_MESSAGE},
        "lastTransitionTime": {"type": "string", "format": "date-time"},
        "observedGeneration": {"type": "integer", "format": "int64", "minimum": 0},
    },
}


@attrs.define(kw_only=True)
class Condition:
    """One aspect of an object's state. `status` is "True", "False" or "Unknown"."""

    type: str
    status: str = "Unknown"
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    observed_generation: int | None = None

    # An empty list does not tell `set_condition` that it is meant for dicts, and gets one of these.
    def __getitem__(self, name: str) -> Any:
        return _as_dict(self)[name]

    def get(self, name: str, default: Any = None) -> Any:
        """A field as it is on the wire, so that code for a list of dicts can read this too."""
        return _as_dict(self).get(name, default)

    __iter__ = None  # Or Python would try `self[0]`.


class _HasType(Protocol):
    """A `Condition`, a model of one, or an imported class for one."""

    @property
    def type(self) -> Any: ...


C = TypeVar("C", bound=_HasType | dict[str, Any])

_WIRE_NAMES = {attribute.name: wire_name(attribute) for attribute in attrs.fields(Condition)}


@overload
def find_condition(conditions: Mapping[str, Any], type: str) -> dict[str, Any] | None: ...
@overload
def find_condition(conditions: Iterable[C] | None, type: str) -> C | None: ...
def find_condition(
    conditions: Iterable[C] | Mapping[str, Any] | None, type: str
) -> C | dict[str, Any] | None:
    """The condition of this type in a list or an untyped object, if there is one."""
    items: Any = conditions
    if isinstance(conditions, Mapping):
        items = (_checked_object(conditions).get("status") or {}).get("conditions")
    if not isinstance(items, Iterable | None):
        raise TypeError(
            f"A {items.__class__.__name__} is no list of conditions. "
            "Pass the list, such as obj.status.conditions."
        )
    return next((one for one in items or () if _get(one, "type") == type), None)


def set_condition(
    conditions: list[C] | dict[str, Any],
    type: str,
    status: bool | None,
    *,
    reason: str,
    message: str = "",
    observed_generation: int | None = None,
) -> bool:
    """Adds or updates a condition, and tells whether anything changed.

    `conditions` is a list of `Condition`s, dicts or models, or else a whole untyped object.
    A `status` of None means unknown. The transition time moves only when the status does,
    so repeating a call causes no write. A message over 32 KiB is cut short.
    """
    _check(type, status, reason)
    items = _list_in(conditions)
    current: Any = find_condition(items, type)
    wanted = Condition(
        type=type,
        status=_STATUS_TEXT[status],
        reason=reason,
        # Cut by bytes, which is how built-in kinds count.
        message=message.encode(errors="replace")[:_MAX_MESSAGE].decode(errors="ignore"),
        last_transition_time=datetime.now(UTC).replace(microsecond=0),
        observed_generation=observed_generation,
    )
    if current is None:
        neighbour = conditions if isinstance(conditions, dict) else next(iter(items), None)
        items.append(_like(neighbour, wanted))
        return True
    is_dict = isinstance(current, dict)
    names = [name for name in _WIRE_NAMES if is_dict or hasattr(current, name)]
    if _get(current, "status") == wanted.status and _get(current, "last_transition_time"):
        names.remove("last_transition_time")
    held = {name: _get(current, name) for name in names}
    held["message"] = held.get("message") or ""
    if all(held[name] == getattr(wanted, name) for name in names):
        return False
    for name in names:
        if not is_dict:
            setattr(current, name, getattr(wanted, name))
        elif (value := wanted.get(_WIRE_NAMES[name])) is not None:
            current[_WIRE_NAMES[name]] = value
        else:
            current.pop(_WIRE_NAMES[name], None)
    return True


def _get(condition: Any, name: str) -> Any:
    if isinstance(condition, Mapping):
        return condition.get(_WIRE_NAMES[name])
    return getattr(condition, name, None)


def _as_dict(condition: Condition) -> dict[str, Any]:
    data = {wire: getattr(condition, name) for name, wire in _WIRE_NAMES.items()}
    if time := condition.last_transition_time:
        data["lastTransitionTime"] = time.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return {name: value for name, value in data.items() if value is not None}


def _like(neighbour: Any, condition: Condition) -> Any:
    """`condition` in the form of its neighbour: a dict, a model, or an imported class."""
    if isinstance(neighbour, dict):
        return _as_dict(condition)
    if neighbour is None or isinstance(neighbour, Condition):
        return condition
    names = [name for name in _WIRE_NAMES if hasattr(neighbour, name)]
    try:
        return type(neighbour)(**{name: getattr(condition, name) for name in names})
    except (TypeError, ValueError):  # Its class requires more than a condition has.
        return condition


def _list_in(conditions: list[Any] | dict[str, Any]) -> list[Any]:
    if conditions is None:
        raise TypeError("The conditions are None. Assign an empty list first, and pass that.")
    if not isinstance(conditions, dict):
        return conditions
    if _checked_object(conditions).get("status") is None:
        conditions["status"] = {}
    if conditions["status"].get("conditions") is None:
        conditions["status"]["conditions"] = []
    items: list[Any] = conditions["status"]["conditions"]
    return items


def _checked_object(obj: Mapping[str, Any]) -> Mapping[str, Any]:
    if "metadata" not in obj and "kind" not in obj and not isinstance(obj, Untyped):
        raise TypeError("This dict is no whole object. Pass the object, or its list of conditions.")
    return obj


def _check(condition_type: str, status: object, reason: str) -> None:
    if status is not None and not isinstance(status, bool):
        raise TypeError(f"A condition's status is True, False or None (unknown), not {status!r}.")
    if len(condition_type) > _MAX_TYPE or not re.fullmatch(_TYPE, condition_type):
        raise ValueError(
            f"The API server would reject the condition type {condition_type!r}. "
            "Use one word, such as 'Ready' or 'example.com/Ready'."
        )
    if len(reason) > _MAX_REASON or not re.fullmatch(_REASON, reason):
        raise ValueError(
            f"The API server would reject the condition reason {reason!r}. "
            "Use one CamelCase word, such as 'PodsPending', and put sentences in message=."
        )
