"""An operator's end of the pipes to the driver."""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping

# The order to give every object one more pass.
POLL = b"p"


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def exit_with_driver(orders: Mapping[bytes, Callable[[], None]] | None = None) -> None:
    """Stdin ends when the driver does, even if that is killed. Each byte before is an order."""

    def wait_and_exit() -> None:
        while order := os.read(sys.stdin.fileno(), 1):
            (orders or {})[order]()
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
