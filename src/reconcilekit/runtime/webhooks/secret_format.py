"""How the replicas' certificates are stored in their Secret."""

import msgspec

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.webhooks.issuing import is_sound
from reconcilekit.runtime.webhooks.rotation import State

KEY = "certificates.json"
_VERSION = 1


class _Versioned(msgspec.Struct):
    """What every version of the format has."""

    v: int


def encode_state(state: State) -> bytes:
    return msgspec.json.encode({"v": _VERSION, **msgspec.to_builtins(state)})


def decode_state(stored: bytes, secret: str) -> State | None:
    """`None` if it is empty or damaged. A later release's is an error, and so is left alone."""
    try:
        if (version := msgspec.json.decode(stored, type=_Versioned).v) > _VERSION:
            raise SetupError(
                f"The Secret {secret} has certificates in format {version}, and this release "
                f"reads only format {_VERSION}. Run the newer release, or stop all its replicas "
                "and delete the Secret."
            )
        state = msgspec.json.decode(stored, type=State)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return state if is_sound(state) else None
