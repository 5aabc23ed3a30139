"""Finds out quickly that a member is down, so that no pass waits for it."""

import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator

import anyio
from anyio.abc import TaskGroup

from reconcilekit.api.errors import ApiError, Unreachable
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.scheduling.policy import Backoff, backoff_delay

PROBE_SECONDS = 10.0
RETRY = Backoff(first=0.25, cap=10)
_LEAST_PAUSE_SECONDS = 0.1
# The timeout is counted in steps, which a busy event loop stretches. Our own load is no outage.
_STEPS = 30


def suggests_outage(error: ApiError) -> bool:
    return error.status in (0, 401, 408) or error.status >= 500


class Prober:
    """Sends a small request now and then, and at once when something else goes wrong."""

    def __init__(
        self,
        send: Callable[[], Awaitable[object]],
        log_in: Callable[[], Awaitable[object]],
        timeout: float,
        on_change: Callable[[], None],
    ) -> None:
        self.error: ApiError | None = None
        """Why the last probe failed."""
        self.has_answered = False
        self._send = send
        self._log_in = log_in
        self._is_logging_in = False
        self._timeout = timeout
        self._on_change = on_change
        self._wanted = self._begun = self._ended = 0
        self._waiting: set[anyio.CancelScope] = set()
        self._changed = Notifier()

    async def run(self) -> None:
        async with background_tasks() as tasks:
            await self._keep_probing(tasks)

    def stop(self, error: ApiError) -> None:
        """Once `run` has ended, so that nobody waits for a probe that will never come."""
        self.error = error
        self._cancel_waiting()

    def ask(self) -> None:
        """For a probe that begins after now."""
        self._wanted = self._begun + 1
        self._changed.fire()

    async def check(self) -> None:
        """Returns when `error` is that of a probe that began after the call."""
        self.ask()
        wanted = self._wanted
        await self._changed.until(lambda: self._ended >= wanted)

    @contextlib.contextmanager
    def until_down(self) -> Iterator[None]:
        """Cancels the block, without an error, if a probe fails."""
        with anyio.CancelScope() as scope:
            self._waiting.add(scope)
            try:
                yield
            finally:
                self._waiting.remove(scope)

    def _cancel_waiting(self) -> None:
        for scope in self._waiting:
            scope.cancel()

    async def _log_in_without_hurry(self) -> None:
        """An exec plugin that is slower than a probe's timeout would never get to finish."""
        with contextlib.suppress(Exception):  # The next probe reports it.
            await self._log_in()
        self._is_logging_in = False

    async def _keep_probing(self, tasks: TaskGroup) -> None:
        failures, rng = 0, random.Random()
        while True:
            self._begun += 1
            self.error = await self._probe()
            self._ended = self._begun
            self.has_answered |= self.error is None
            failures = failures + 1 if self.error else 0
            if self.error:
                self._cancel_waiting()
            if self.error and not self._is_logging_in:
                self._is_logging_in = True
                tasks.start_soon(self._log_in_without_hurry)
            self._changed.fire()
            self._on_change()
            await anyio.sleep(_LEAST_PAUSE_SECONDS)
            usual = PROBE_SECONDS * rng.uniform(0.75, 1)
            with anyio.move_on_after(backoff_delay(RETRY, failures, rng) if failures else usual):
                await self._changed.until(lambda: self._wanted > self._begun)

    async def _probe(self) -> ApiError | None:
        async def give_up(scope: anyio.CancelScope) -> None:
            for _ in range(_STEPS):
                await anyio.sleep(self._timeout / _STEPS)
            scope.cancel()

        async with background_tasks() as tasks:
            tasks.start_soon(give_up, tasks.cancel_scope)
            try:
                await self._send()
            except ApiError as error:
                # Any other refusal is an answer, and the server has accepted our credentials.
                return error if suggests_outage(error) else None
            except Exception as error:
                # Its text may hold a credential.
                return Unreachable(
                    f"A request cannot be sent ({type(error).__name__}). Check the server, "
                    "tls-server-name and credentials in its kubeconfig."
                )
            return None
        return Unreachable(
            f"No answer within {self._timeout:g} s. If it is always so slow, raise "
            "rk.Fleet(timeout=)."
        )
