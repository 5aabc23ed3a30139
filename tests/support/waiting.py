import inspect
import time

import anyio


async def eventually(check, *, timeout=30, every=0.01):
    """Calls `check`, which may be async, until it returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        await anyio.sleep(every)
