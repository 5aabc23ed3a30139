"""Keeps many watches cheap: they start a few at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

STARTS_AT_ONCE = 16
# A start that takes longer gives up its turn, so that an API that hangs cannot stop the others.
TURN_SECONDS = 0.25
# Well below the silence after which a reflector counts as stuck.
_LONGEST_WAIT = 240.0


class Starts:
    """Lets lists and watches start in turn. Each may need a new connection, and its handshake."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(STARTS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[bool]:
        """Gives False if the turn never came."""
        has_turn = False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                has_turn = await self._turns.acquire()

        def give_up() -> None:
            nonlocal has_turn
            if has_turn:
                has_turn = False
                self._turns.release()

        timer = asyncio.get_running_loop().call_later(TURN_SECONDS, give_up)
        try:
            yield has_turn
        finally:
            timer.cancel()
            give_up()
