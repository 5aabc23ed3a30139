"""A logger whose calls never raise."""

import types
from collections.abc import Callable
from typing import Any

_METHODS = (
    "debug", "info", "msg", "warning", "warn", "error", "exception", "critical", "fatal", "log",
)  # fmt: skip


class SafeLogger:
    """Passes each call on to a structlog logger, and what that raises to `on_failure`."""

    __slots__ = ("_inner", "_on_failure")

    def __init__(self, inner: Any, on_failure: Callable[[BaseException], None]) -> None:
        self._inner = inner
        self._on_failure = on_failure

    def bind(self, /, **fields: Any) -> "SafeLogger":
        return SafeLogger(self._inner.bind(**fields), self._on_failure)

    def new(self, /, **fields: Any) -> "SafeLogger":
        return SafeLogger(self._inner.new(**fields), self._on_failure)

    def unbind(self, *keys: str) -> "SafeLogger":
        return SafeLogger(self._inner.unbind(*keys), self._on_failure)

    def try_unbind(self, *keys: str) -> "SafeLogger":
        return SafeLogger(self._inner.try_unbind(*keys), self._on_failure)

    def __getattr__(self, name: str) -> Any:
        # Not `self._inner`, which would recurse while a copy is being made.
        return getattr(object.__getattribute__(self, "_inner"), name)


def _add_methods(name: str) -> None:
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
    """structlog takes a line's call site from the first frame whose module is not one of its own.

    The copy can use built-ins and its closure, but no global names.
    """
    module = {"__name__": f"structlog.{__name__}"}
    return types.FunctionType(function.__code__, module, closure=function.__closure__)


for _name in _METHODS:
    _add_methods(_name)
