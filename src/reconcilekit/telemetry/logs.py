"""Logs on stderr: readable on a terminal, one JSON object a line otherwise."""

import logging
import sys
from typing import Any, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

Logger = FilteringBoundLogger
LEVELS = ("debug", "info", "warning", "error")

# C0 and C1 controls, which would let an object's text drive the terminal.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES_BUT_NEWLINE = {code: text for code, text in _ESCAPES.items() if code != ord("\n")}


def printable(text: str) -> str:
    """Spells out control characters, other than line ends."""
    return text.translate(_ESCAPES_BUT_NEWLINE)


def one_line(text: str) -> str:
    """Spells out all that is not plain text, such as line ends and changes of direction."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def get_logger(**fields: Any) -> Logger:
    """A logger that follows the program's structlog configuration, if it has one."""
    if structlog.is_configured():
        return cast(Logger, structlog.get_logger().bind(**fields))
    return cast(Logger, structlog.wrap_logger(_Stderr(), **_settings("info")).bind(**fields))


def configure_process(level: str) -> None:
    """Sends structlog and `logging` to stderr, unless the program has set them up itself."""
    if not structlog.is_configured():
        structlog.configure(logger_factory=lambda *_: _Stderr(), **_settings(level))
    handler = logging.StreamHandler()
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processors=_foreign_processors()))
    logging.basicConfig(handlers=[handler], level=level.upper())


class _Stderr:
    """Looks `sys.stderr` up for each line, because programs and test runners replace it."""

    def msg(self, line: str) -> None:
        sys.stderr.write(line + "\n")

    debug = info = warning = error = critical = msg


def _settings(level: str) -> dict[str, Any]:
    return {
        "processors": _processors(),
        "wrapper_class": structlog.make_filtering_bound_logger(level),
    }


def _foreign_processors() -> list[Processor]:
    return [structlog.stdlib.ProcessorFormatter.remove_processors_meta, *_processors()]


def _processors() -> list[Processor]:
    # format_exc_info prints no local variables, which may hold secrets.
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.format_exc_info,
    ]
    if not sys.stderr.isatty():
        timestamp = structlog.processors.TimeStamper(fmt="iso")
        return [*common, timestamp, structlog.processors.JSONRenderer(default=str)]
    return [
        *common,
        structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
        _escape_controls,
        structlog.dev.ConsoleRenderer(
            sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        ),
    ]


def _escape_controls(_logger: object, _method: str, event: EventDict) -> EventDict:
    return {
        name: printable(value) if name == "exception" else str(value).translate(_ESCAPES)
        for name, value in event.items()
    }
