"""Logs on stderr: readable on a terminal, one JSON object a line otherwise."""

import contextlib
import logging
from typing import Any, cast

import structlog
from structlog.typing import FilteringBoundLogger

from reconcilekit.telemetry.rendering import printable as printable
from reconcilekit.telemetry.rendering import processors
from reconcilekit.telemetry.safelogger import SafeLogger
from reconcilekit.telemetry.stderr import Stderr

Logger = FilteringBoundLogger
LEVELS = ("debug", "info", "warning", "error")


def one_line(text: str) -> str:
    """Spells out all that is not plain text, such as line ends and changes of direction."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def get_logger(**fields: Any) -> Logger:
    """A logger that never raises, and follows the program's structlog configuration, if any."""
    if structlog.is_configured():
        try:
            return cast(Logger, SafeLogger(structlog.get_logger().bind(**fields), _tell_failure))
        except Exception as error:
            _tell_failure(error)
    own = structlog.wrap_logger(_Lines(), **_settings("info"))
    return cast(Logger, SafeLogger(own.bind(**fields), _tell_failure))


def configure_process(level: str) -> None:
    """Sends structlog and `logging` to stderr, unless the program has set them up itself."""
    if not structlog.is_configured():
        structlog.configure(logger_factory=lambda *_: _Lines(), **_settings(level))
    formatter = structlog.stdlib.ProcessorFormatter
    handler = _Handler()
    handler.setFormatter(formatter(processors=[formatter.remove_processors_meta, *processors()]))
    logging.basicConfig(handlers=[handler], level=level.upper())


class _Lines:
    """What structlog hands its finished lines to."""

    def msg(self, line: str) -> None:
        STDERR.write_line(line)

    debug = info = warning = error = critical = msg


class _Handler(logging.Handler):
    """Writes the records of the `logging` module among our own lines."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            STDERR.write_line(self.format(record))
        except Exception as error:
            _tell_failure_at(f"{record.pathname}:{record.lineno}", error)


def _settings(level: str) -> dict[str, Any]:
    return {
        "processors": processors(),
        "wrapper_class": structlog.make_filtering_bound_logger(level),
    }


def _warning(event: str, **fields: Any) -> str:
    """A line that does not depend on the program's configuration."""
    line: Any = {**fields, "event": event}
    for processor in processors():
        line = processor(None, "warning", line)
    return cast(str, line)


def _tell_failure(error: BaseException) -> None:
    caller = error.__traceback__ and error.__traceback__.tb_frame.f_back
    _tell_failure_at(f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else "", error)


def _tell_failure_at(place: str, error: BaseException) -> None:
    """Shows nothing of the line: the processor that failed may be the one that hides secrets."""
    with contextlib.suppress(Exception):
        STDERR.write_line(_warning("a log call failed", at=place, error=type(error).__name__))


STDERR = Stderr(lambda lost: _warning("dropped log lines that stderr did not take", lines=lost))
