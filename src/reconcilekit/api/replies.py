"""Reads the envelopes of successful replies."""

from typing import TypeVar

import msgspec

from reconcilekit.api.errors import Unreachable

T = TypeVar("T")


def decode_reply(body: bytes, cls: type[T], server: str) -> T:
    """Raises Unreachable when something else answered, such as a gateway's login page."""
    try:
        return msgspec.json.decode(body, type=cls)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Unreachable(
            f"The reply from {server} is not that of a Kubernetes API server. "
            "Check the server in the kubeconfig, and any gateway in between."
        ) from None
