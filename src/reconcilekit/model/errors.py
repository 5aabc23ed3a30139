"""Errors whose message says all there is to say, so they are shown without a traceback."""


class SetupError(ValueError):
    """A definition, setting or file cannot work. The message names the cause and the way out."""


class DecodeError(ValueError):
    """An object does not fit its class. The message gives the field's path, never its value."""
