"""An operator that runs in the background of a test, and the ways to wait for it."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import anyio

from reconcilekit.api.client import Client, rest_client_of
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.manager import Manager
from reconcilekit.testing.fleet import Members
from reconcilekit.testing.reports import failures_of, object_report, queue_report

T = TypeVar("T")

TIMEOUT = 30.0
_POLL_SECONDS = 0.02


class Operator:
    """What `rk_run` gives. A wait that times out raises AssertionError, and says what it saw."""

    def __init__(self, manager: Manager, client: Client, members: Members | None = None) -> None:
        self.manager = manager
        self._client = client
        self._members = members or Members()

    async def settle(self, *, allow_failures: bool = False, timeout: float = TIMEOUT) -> None:
        """Waits until all that was written so far is dealt with, and no object is failing."""
        __tracebackhide__ = True
        with anyio.move_on_after(timeout) as wait:
            await self.manager.wait_settled()
        if wait.cancelled_caught:
            report = await queue_report(self.manager, self._client)
            raise AssertionError(f"The operator had not settled after {timeout:g} s.\n{report}")
        if self.manager.failures() and not allow_failures:
            raise AssertionError(f"The operator has settled.\n{failures_of(self.manager)}")

    @overload
    async def wait_for(
        self,
        cls: type[T],
        name: str,
        /,
        *,
        namespace: str | None = None,
        cluster: str = "",
        condition: str | None = None,
        until: Callable[[T], object] | None = None,
        timeout: float = TIMEOUT,
    ) -> T: ...

    @overload
    async def wait_for(
        self,
        obj: T,
        /,
        *,
        cluster: str = "",
        condition: str | None = None,
        until: Callable[[T], object] | None = None,
        timeout: float = TIMEOUT,
    ) -> T: ...

    async def wait_for(
        self,
        target: Any,
        name: str | None = None,
        /,
        *,
        namespace: str | None = None,
        cluster: str = "",
        condition: str | None = None,
        until: Callable[[Any], object] | None = None,
        timeout: float = TIMEOUT,
    ) -> Any:
        """Returns the object once it exists, has `condition`, and `until(obj)` is true.

        `condition` is a type such as `"Ready"`, or `"Ready=False"`. It does not count while it, or
        the status, has an `observedGeneration` behind the object's. `cluster` names a member of
        `rk_fleet` to look in.
        """
        __tracebackhide__ = True
        has_condition = _check_for(condition)

        def is_there(obj: Any) -> bool:
            return obj is not None and has_condition(obj) and bool(until is None or until(obj))

        wishes = [condition and f"have the condition {condition}", until and "satisfy `until`"]
        wish = " and ".join(filter(None, wishes)) or "appear"
        return await self._wait(target, name, namespace, cluster, is_there, wish, timeout)

    async def wait_gone(
        self,
        target: object,
        name: str | None = None,
        /,
        *,
        namespace: str | None = None,
        cluster: str = "",
        timeout: float = TIMEOUT,
    ) -> None:
        """Waits until there is no such object. It takes an object, or a type and name."""
        __tracebackhide__ = True
        await self._wait(target, name, namespace, cluster, lambda obj: obj is None, "go", timeout)

    async def _wait(
        self,
        target: object,
        name: str | None,
        namespace: str | None,
        cluster: str,
        is_done: Callable[[Any], bool],
        wish: str,
        timeout: float,
    ) -> Any:
        __tracebackhide__ = True
        client = self._members.client_of(cluster) if cluster else self._client
        codec, _, key = await rest_client_of(client).locate(target, name, namespace)
        deadline = anyio.current_time() + timeout
        while True:
            obj = await client.get_or_none(codec.cls, key.name, namespace=key.namespace)
            if is_done(obj):
                return obj
            if anyio.current_time() >= deadline:
                report = await object_report(self.manager, codec, key, obj, cluster)
                place = f" in cluster {cluster}" if cluster else ""
                raise AssertionError(
                    f"{codec.kind} {key}{place} did not {wish} within {timeout:g} s.\n{report}"
                    f"{failures_of(self.manager)}"
                )
            await anyio.sleep(_POLL_SECONDS)


def _check_for(condition: str | None) -> Callable[[object], bool]:
    if condition is None:
        return lambda _: True
    kind, has_value, value = str(condition).partition("=")
    value = value.capitalize() if has_value else "True"
    if not (isinstance(condition, str) and kind and value in ("True", "False", "Unknown")):
        raise SetupError(
            f"{condition!r} is no condition. Write 'Ready' or 'Ready=False', "
            "and pass a function as until=."
        )

    def check(obj: object) -> bool:
        document = to_json(obj)
        status, generation = document.get("status") or {}, document["metadata"].get("generation", 0)
        return any(
            (one.get("type"), one.get("status")) == (kind, value)
            and (one.get("observedGeneration") or status.get("observedGeneration") or generation)
            >= generation
            for one in status.get("conditions") or ()
        )

    return check
