"""Makes log lines readable beside the lines of the passes."""

import re
from collections.abc import Sequence
from pathlib import Path

import attrs
import structlog
from structlog.typing import EventDict

import reconcilekit
from reconcilekit.cli.dev.access import with_way_out
from reconcilekit.cli.dev.screen import Screen, clock, text

_STYLES = {"debug": "dim", "info": "blue", "warning": "yellow", "error": "red", "critical": "red"}
# The pass's own line has these.
_OF_THE_PASS = ("controller", "cause", "lane")
_FAILURES = ("pass failed", "call failed")
_PACKAGE = re.escape(str(Path(reconcilekit.__file__).parent))
_FRAME = re.compile(r'^  File ".*\n(    .*\n)*', re.MULTILINE)
_OUR_FRAME = re.compile(rf'^  File "{_PACKAGE}/.*\n(    .*\n)*', re.MULTILINE)


@attrs.define
class LogRenderer:
    """The last structlog processor."""

    _screen: Screen
    namespaces: Sequence[str] = ()
    """Those that the operator is limited to."""
    runs_in_fleet: bool = False

    def __call__(self, _logger: object, _method: str, event: EventDict) -> str:
        fields = dict(event)
        message, level = str(fields.pop("event", "")), str(fields.pop("level", "info"))
        trace = _users_frames(str(fields.pop("exception", "")))
        if is_of_a_pass := all(name in fields for name in _OF_THE_PASS):
            fields = {name: one for name, one in fields.items() if name not in _OF_THE_PASS}
        if is_of_a_pass and message == "pass ended":
            raise structlog.DropEvent
        if is_of_a_pass and message in _FAILURES and "retry" in fields:
            return "\n".join(self._failure(fields, trace))

        if message == "running" and "controllers" in fields:
            fields.pop("server", None)  # It is always the local one.
        if message.startswith("stopping once running passes end"):
            fields.pop("signal", None)  # With --reload it is the supervisor's, not the user's.
        first, _, rest = message.partition("\n")
        body = text(first)
        if is_of_a_pass and "key" in fields:
            body = text(f"{fields.pop('key')}: ", "dim") + body
        # An error is a sentence or several, and gets lines of its own.
        error = "" if fields.get("error") is None else str(fields.pop("error"))
        for name, value in fields.items():
            body += text(f" {name}=", "dim") + text(_quoted(value))
        head = clock() + text(f"{level} ", _STYLES.get(level, ""))
        details = "\n".join(filter(None, [rest, "" if error in trace else error, trace]))
        return "\n".join([*self._screen.wrapped(head, body), *self._details(details)])

    def with_way_out(self, message: str) -> str:
        return with_way_out(message, self.namespaces, runs_in_fleet=self.runs_in_fleet)

    def _failure(self, fields: EventDict, trace: str) -> list[str]:
        """Goes on from the pass's line, which has just been printed."""
        error = trace or str(fields.get("error"))
        which = f"{fields['key']}: " if "batch" in fields else ""
        retry = self._screen.block(f"Next try: {fields['retry']}.", "dim")
        return [*self._details(which + error, "red"), *retry]

    def _details(self, details: str, style: str = "") -> list[str]:
        return self._screen.block(self.with_way_out(details), style)


def _users_frames(trace: str) -> str:
    """Without the library's frames, unless there are no others."""
    shorter = _OUR_FRAME.sub("", trace)
    return shorter if _FRAME.search(shorter) else trace


def _quoted(value: object) -> str:
    if value and isinstance(value, list) and all(isinstance(one, str) for one in value):
        value = ",".join(value)
    try:
        shown = str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"
    return f'"{shown}"' if isinstance(value, str) and (" " in shown or not shown) else shown
