"""The errors that every layer raises, and safe handling of those that a user's code raises.

The messages of `SetupError` and `DecodeError` are complete, so they are shown without a traceback.
"""

_LONGEST_TEXT = 32 * 1024


class SetupError(ValueError):
    """A definition, setting or file cannot work. The message names the cause and the way out."""


class DecodeError(ValueError):
    """An object does not fit its class. The message gives the field's path, never its value."""


def as_exception(error: BaseException) -> Exception:
    """Turns whatever a user's code raised into an `Exception`, so that it fails only that call.

    That includes `sys.exit()` and a stray cancellation. KeyboardInterrupt is raised again.
    """
    # A task group wraps even a lone exception, which would hide what it asks for.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    if isinstance(error, Exception):
        return error
    # `pytest.fail` in a pass under test must fail that test, and not be retried away.
    if isinstance(error, KeyboardInterrupt) or any(
        base.__module__ == "_pytest.outcomes" for base in type(error).__mro__
    ):
        raise error
    wrapped = RuntimeError(f"The operator's code raised {type(error).__name__}.")
    wrapped.__cause__ = error
    return wrapped


def text_of(error: BaseException) -> str:
    """`str(error)`, which cannot fail, can be encoded and is of a bounded length."""
    try:
        return encodable(str(error)[:_LONGEST_TEXT])
    except BaseException as failure:
        return f"<its str() raised {type(as_exception(failure)).__name__}>"


def encodable(text: str) -> str:
    """A plain `str`, with lone surrogates spelt out: UTF-8 has no bytes for them."""
    return str.encode(text, errors="backslashreplace").decode()
