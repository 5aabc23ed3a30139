"""Runs a protocol against the API server.

It has a thread, an event loop and a connection of its own, so that neither reconcile traffic nor a
pass that blocks the main loop can delay a heartbeat.
"""

import asyncio
import contextlib
import math
import random
import secrets
import threading
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
import attrs

from reconcilekit.api.errors import ApiError
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.api.rest import connect
from reconcilekit.concurrency import Notifier, background_tasks
from reconcilekit.coordination.election import LeaderElector
from reconcilekit.coordination.leases import Failure, Steps, Wait
from reconcilekit.coordination.member import ShardMember
from reconcilekit.coordination.participant import Assignment, Participant, Timings
from reconcilekit.coordination.sharding import Sharding
from reconcilekit.coordination.transport import Transport
from reconcilekit.model.errors import SetupError
from reconcilekit.telemetry.logs import get_logger

_REPEAT_LOG_SECONDS = 60.0


@attrs.frozen(kw_only=True)
class CoordinationConfig:
    """What to take part in: a shard group, or else the election called `name`."""

    name: str
    sharding: Sharding | None
    identity: str
    scope: str
    namespace: str
    timings: Timings
    kubeconfig: Kubeconfig | None = attrs.field(repr=False)
    context: str | None


class Coordinator:
    """Runs leader election or a shard group in its own thread, and reports each assignment.

    Its public methods are for the main loop. Those with an underscore run in that thread.
    """

    def __init__(self, config: CoordinationConfig) -> None:
        self.assignment = Assignment()
        """The newest, even while the main loop has yet to hear of it."""
        self.has_left = False
        self._config = config
        self._loop = asyncio.new_event_loop()
        self._news = Notifier()
        self._tell_main: Callable[[Assignment], object] = lambda _: None
        self._participant: Participant | None = None
        self._is_leaving = self._is_stopped = False
        # Until then a refusal is a mistake in the set-up, and ends the start. Later, it may pass.
        self._starting_until = math.inf
        self._logged_at: dict[str, float] = {}
        self._log = get_logger(identity=config.identity, lease=config.name)

    @contextlib.asynccontextmanager
    async def running(self, on_assignment: Callable[[Assignment], None]) -> AsyncIterator[None]:
        """Calls `on_assignment` with each assignment in turn, and raises what ends the protocol."""
        main_loop = asyncio.get_running_loop()
        ended = anyio.Event()
        errors: list[BaseException] = []

        def thread_main() -> None:
            try:
                with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                    runner.run(self._run())
            except BaseException as error:
                errors.append(error)
            finally:
                self._publish(Assignment())
                main_loop.call_soon_threadsafe(ended.set)

        async def watch_thread() -> None:
            await ended.wait()
            self.has_left = True
            on_assignment(self.assignment)
            if errors:
                raise errors[0]

        self._tell_main = lambda newest: main_loop.call_soon_threadsafe(on_assignment, newest)
        threading.Thread(target=thread_main, name="reconcilekit-leases", daemon=True).start()
        try:
            async with background_tasks() as tasks:
                tasks.start_soon(watch_thread)
                yield
        finally:
            self._is_stopped = True
            self.tell(None, lambda _: None)
            with anyio.CancelScope(shield=True):
                await ended.wait()

    def tell(self, incarnation: str | None, message: Callable[[Participant], None]) -> None:
        """Calls `message` in the thread, unless `incarnation` is given and has been replaced."""

        def deliver() -> None:
            participant = self._participant
            if participant and incarnation in (None, participant.assignment().incarnation):
                message(participant)
            self._publish_and_wake()

        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self._loop.call_soon_threadsafe(deliver)

    def leave(self, *, patience: float) -> None:
        self._is_leaving = True
        self.tell(None, lambda participant: participant.leave(patience=patience))

    async def _run(self) -> None:
        config = self._config
        async with connect(kubeconfig=config.kubeconfig, context=config.context) as client:
            transport = Transport(
                client,
                config.namespace,
                name=config.name,
                is_group=config.sharding is not None,
                timeout=config.timings.request_timeout,
            )
            while not (self._is_leaving or self._is_stopped):
                try:
                    await self._run_incarnation(transport)
                except Exception as error:
                    if self._is_starting():
                        raise
                    await self._pause_after(error)

    async def _pause_after(self, error: Exception) -> None:
        """Gives everything up for a while, as when somebody has spoilt the shard table."""
        self._participant = None
        self._publish(Assignment())
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        cause = str(error) if isinstance(error, SetupError) else repr(error)
        self._log_throttled(f"Cannot work with the Leases as they are; serving nothing. {cause}")
        with anyio.move_on_after(self._config.timings.renew_every):
            await self._news.until(lambda: self._is_leaving or self._is_stopped)

    async def _run_incarnation(self, transport: Transport) -> None:
        self._participant = participant = self._new_participant()
        listed = anyio.Event()
        async with background_tasks() as tasks:
            tasks.start_soon(self._follow, transport, participant, listed)
            for steps in participant.tasks():
                tasks.start_soon(self._drive, transport, steps, listed)
            while not (participant.has_ended or self._is_stopped):
                if self._is_leaving and not listed.is_set():
                    break
                await self._news.wait()
        if participant.has_ended and not self._is_leaving:
            self._log.warning("lost the Lease; joining again")

    def _new_participant(self) -> Participant:
        config = self._config
        common: dict[str, Any] = {
            "identity": config.identity,
            "incarnation": secrets.token_hex(6),
            "timings": config.timings,
            "clock": time.monotonic,
            "rng": random.Random(),
        }
        if config.sharding is None:
            return LeaderElector(config.name, **common)
        return ShardMember(
            config.sharding, scope=config.scope, log_throttled=self._log_throttled, **common
        )

    async def _follow(
        self, transport: Transport, participant: Participant, listed: anyio.Event
    ) -> None:
        def on_news() -> None:
            listed.set()
            self._publish_and_wake()

        timings = self._config.timings
        while True:
            began = anyio.current_time()
            try:
                await transport.follow(participant.cache, on_news)
            except ApiError as error:
                self._failed(error)
                await anyio.sleep(timings.renew_every * random.uniform(0.5, 1))
            # Only a watch that ends at once earns a pause, which would delay a handover.
            await anyio.sleep_until(began + timings.retry_after)

    async def _drive(self, transport: Transport, steps: Steps[None], listed: anyio.Event) -> None:
        """Runs one of the protocol's generators: sends its requests, and gives it the replies."""
        await listed.wait()
        participant = self._participant
        assert participant
        reply: object = None
        while True:
            try:
                request = steps.send(reply)
            except StopIteration:
                self._publish_and_wake()
                return
            # Only a reply is news: otherwise the tasks would wake each other for ever.
            if reply is not None or participant.has_ended:
                self._news.fire()
            self._publish(participant.assignment())
            if isinstance(request, Wait):
                await self._news.wait(request.until - time.monotonic())
                reply = None
                continue
            try:
                reply = await transport.send(request)
            except ApiError as error:
                self._failed(error)
                reply = Failure.LOST

    def _is_starting(self) -> bool:
        return time.monotonic() < self._starting_until

    def _track_startup(self, assignment: Assignment) -> None:
        """Startup ends once we know who holds what, or have been in touch for a lease duration.

        A read alone is not enough: if nobody leads, the write that follows may be refused.
        """
        if assignment.in_touch_until == -math.inf:
            return
        has_place = assignment.epoch if self._config.sharding else any(assignment.holders)
        left = 0 if has_place else self._config.timings.duration
        self._starting_until = min(self._starting_until, time.monotonic() + left)

    def _failed(self, error: ApiError) -> None:
        if error.status in (401, 403, 404, 422) and self._is_starting():
            raise error
        if error.status != 410:
            self._log_throttled(f"Cannot read or write the Leases. {error}")

    def _log_throttled(self, message: str) -> None:
        now = time.monotonic()
        self._logged_at = {
            said: at for said, at in self._logged_at.items() if now - at < _REPEAT_LOG_SECONDS
        }
        if message not in self._logged_at:
            self._logged_at[message] = now
            self._log.error(message)

    def _publish_and_wake(self) -> None:
        if self._participant:
            self._publish(self._participant.assignment())
        self._news.fire()

    def _publish(self, assignment: Assignment) -> None:
        if assignment != self.assignment:
            self.assignment = assignment
            self._track_startup(assignment)
            self._tell_main(assignment)
