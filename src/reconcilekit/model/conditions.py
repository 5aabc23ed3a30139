"""Status conditions, as `kubectl wait --for=condition=...` reads them."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import attrs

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


def find_condition(conditions: Iterable[Condition], type: str) -> Condition | None:  # noqa: A002
    """The condition of this type, if there is one."""
    return next((condition for condition in conditions if condition.type == type), None)


def set_condition(
    conditions: list[Condition],
    type: str,  # noqa: A002
    status: bool | None,
    *,
    reason: str,
    message: str = "",
    observed_generation: int | None = None,
) -> bool:
    """Adds or updates a condition, and tells whether anything changed.

    A `status` of None means unknown. The transition time moves only when the status does,
    so repeating a call causes no write. A message over 32 KiB is cut short.
    """
    _check(type, status, reason)
    current = find_condition(conditions, type)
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
        conditions.append(wanted)
        return True
    if current.status == wanted.status and current.last_transition_time:
        wanted.last_transition_time = current.last_transition_time
    if current == wanted:
        return False
    for name in attrs.fields_dict(Condition):
        setattr(current, name, getattr(wanted, name))
    return True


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
