"""An operator's end of the pipes to the driver."""

import json
import os
import sys
import threading


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def exit_with_driver() -> None:
    """Stdin ends when the driver does, even if that is killed."""

    def wait_and_exit() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
