"""Turns a log event into its line, whatever its values are."""

import json
import sys
import traceback

import structlog
from structlog.typing import EventDict, Processor

# C0 and C1 controls, which would let an object's text drive the terminal.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES_BUT_NEWLINE = {code: text for code, text in _ESCAPES.items() if code != ord("\n")}


def printable(text: str) -> str:
    """Spells out control characters, other than line ends."""
    return text.translate(_ESCAPES_BUT_NEWLINE)


def processors() -> list[Processor]:
    """Readable on a terminal, and one JSON object a line otherwise."""
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        # It prints no local variables, which may hold secrets.
        structlog.processors.ExceptionRenderer(_format_exception),
    ]
    if not _is_terminal():
        return [*common, structlog.processors.TimeStamper(fmt="iso"), _render_json]
    return [
        *common,
        structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
        _escape_controls,
        structlog.dev.ConsoleRenderer(
            sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        ),
    ]


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except Exception:  # It is closed or missing.
        return False


def _text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _format_exception(exc_info: structlog.typing.ExcInfo) -> str:
    cls, error, frames = exc_info
    try:
        return "".join(traceback.format_exception(cls, error, frames)).removesuffix("\n")
    except Exception:
        places = [
            f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_tb(frames)
        ]
        return f"{''.join(places)}{cls.__name__}: {_text_of(error)}"


_to_json = json.JSONEncoder(default=_text_of).encode


def _render_json(_logger: object, _method: str, event: EventDict) -> str:
    try:
        return _to_json(event)
    except Exception:
        return _to_json({_text_of(name): _fit_for_json(value) for name, value in event.items()})


def _fit_for_json(value: object) -> object:
    try:
        _to_json(value)
    except Exception:  # It is circular, perhaps, or has keys that are not text.
        return _text_of(value)
    return value


def _escape_controls(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {
        _text_of(name).translate(_ESCAPES): _text_of(value).translate(
            _ESCAPES_BUT_NEWLINE if name == "exception" else _ESCAPES
        )
        for name, value in event.items()
    }
