"""Logs on stderr: readable on a terminal, one JSON object a line otherwise. They never raise."""

import contextlib
import json
import logging
import sys
import traceback
import types
from typing import Any, cast

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from reconcilekit.telemetry.repeats import repeats_of_loop
from reconcilekit.telemetry.stderr import Stderr

Logger = FilteringBoundLogger
LEVELS = ("debug", "info", "warning", "error")
_METHODS = (
    "debug", "info", "msg", "warning", "warn", "error", "exception", "critical", "fatal", "log",
)  # fmt: skip
# Each of a kind's watches says this, and there may be one for every namespace.
_SUMMARISED = ("cannot list or watch; retrying",)
# C0 and C1 controls, which would let an object's text drive the terminal.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_ESCAPES_BUT_NEWLINE = {code: text for code, text in _ESCAPES.items() if code != ord("\n")}
_renderer: Processor | None = None


def render_with(renderer: Processor) -> None:
    """Has `renderer` make the lines of the loggers that are set up from now on."""
    global _renderer
    _renderer = renderer


def one_line(text: str) -> str:
    """Spells out all that is not plain text, such as line ends and changes of direction."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def get_logger(**fields: Any) -> Logger:
    """A logger that never raises, and follows the program's structlog configuration, if any."""
    if structlog.is_configured():
        try:
            return cast(Logger, SafeLogger(structlog.get_logger().bind(**fields)))
        except Exception as error:
            _tell_failure(error)
    own = structlog.wrap_logger(_Lines(), **_settings("info"))
    return cast(Logger, SafeLogger(own.bind(**fields)))


def configure_process(level: str) -> None:
    """Sends structlog and `logging` to stderr, unless the program has set them up itself."""
    if not structlog.is_configured():
        structlog.configure(logger_factory=lambda *_: _Lines(), **_settings(level))
    formatter = structlog.stdlib.ProcessorFormatter
    handler = _Handler()
    handler.setFormatter(formatter(processors=[formatter.remove_processors_meta, *_processors()]))
    logging.basicConfig(handlers=[handler], level=level.upper())


class _Lines:
    """The logger that structlog hands its finished lines to."""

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
        "processors": [_summarise_repeats, *_processors()],
        "wrapper_class": structlog.make_filtering_bound_logger(level),
    }


def _summarise_repeats(_logger: object, _method: str, event: EventDict) -> EventDict:
    if (text := event.get("event")) in _SUMMARISED and "repeats" not in event:

        def summarise(repeats: int) -> None:
            get_logger().warning(**event, repeats=repeats)

        if not repeats_of_loop().admits((text, event.get("kind")), summarise):
            raise structlog.DropEvent
    return event


def _warning(event: str, **fields: Any) -> str:
    """A line that does not depend on the program's configuration."""
    line: Any = {**fields, "event": event}
    for processor in _processors():
        line = processor(None, "warning", line)
    return cast(str, line)


def _tell_failure(error: BaseException) -> None:
    caller = error.__traceback__ and error.__traceback__.tb_frame.f_back
    _tell_failure_at(f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else "", error)


def _tell_failure_at(place: str, error: BaseException) -> None:
    """Shows nothing of the line: the processor that failed may be the one that hides secrets."""
    with contextlib.suppress(Exception):
        STDERR.write_line(_warning("a log call failed", at=place, error=type(error).__name__))


class SafeLogger:
    """Passes each call on to a structlog logger, and reports a failure instead of raising it."""

    __slots__ = ("_inner",)
    # An attribute, because the logging methods cannot use global names.
    _on_failure = staticmethod(_tell_failure)

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def bind(self, /, **fields: Any) -> "SafeLogger":
        return SafeLogger(self._inner.bind(**fields))

    def new(self, /, **fields: Any) -> "SafeLogger":
        return SafeLogger(self._inner.new(**fields))

    def unbind(self, *keys: str) -> "SafeLogger":
        return SafeLogger(self._inner.unbind(*keys))

    def try_unbind(self, *keys: str) -> "SafeLogger":
        return SafeLogger(self._inner.try_unbind(*keys))

    def __getattr__(self, name: str) -> Any:
        # Not `self._inner`, which would recurse while a copy is being made.
        return getattr(object.__getattribute__(self, "_inner"), name)


def _add_log_method(name: str) -> None:
    def call(self: SafeLogger, /, *args: Any, **fields: Any) -> Any:
        try:
            return getattr(self._inner, name)(*args, **fields)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._on_failure(error)

    async def call_async(self: SafeLogger, /, *args: Any, **fields: Any) -> Any:
        try:
            return await getattr(self._inner, f"a{name}")(*args, **fields)
        except Exception as error:
            self._on_failure(error)

    setattr(SafeLogger, name, _hidden_from_call_sites(call))
    setattr(SafeLogger, f"a{name}", _hidden_from_call_sites(call_async))


def _hidden_from_call_sites(function: Any) -> types.FunctionType:
    """A copy of a function that structlog skips when it looks for a log line's call site.

    It skips the frames of its own modules, so the copy poses as one. The copy can use built-ins and
    its closure, but no global names.
    """
    module = {"__name__": f"structlog.{__name__}"}
    return types.FunctionType(function.__code__, module, closure=function.__closure__)


for _name in _METHODS:
    _add_log_method(_name)


def printable(text: str) -> str:
    """Spells out control characters, other than line ends."""
    return text.translate(_ESCAPES_BUT_NEWLINE)


def _processors() -> list[Processor]:
    """Readable on a terminal, and one JSON object a line otherwise."""
    common: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        # It prints no local variables, which may hold secrets.
        structlog.processors.ExceptionRenderer(_format_exception),
    ]
    if _renderer:
        return [*common, _renderer]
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


STDERR = Stderr(lambda lost: _warning("dropped log lines that stderr did not take", lines=lost))
