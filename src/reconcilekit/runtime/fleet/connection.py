"""HTTP to one member: passes fail fast while it is down, and its credentials can be swapped."""

import asyncio
from collections.abc import Callable
from typing import Any

from reconcilekit.api.config import ClientConfig
from reconcilekit.api.connection import Connection
from reconcilekit.api.credentials import credentials_for
from reconcilekit.api.errors import ApiError, ClusterUnavailable
from reconcilekit.api.flow_control import is_in_a_pass
from reconcilekit.runtime.fleet.health import Prober, suggests_outage
from reconcilekit.runtime.passes.failures import CONNECTING

DOWN = "Down"
_REQUEST_SECONDS = 30.0
# A request that has had no answer for so long starts a probe.
_SUSPECT_SECONDS = 0.5
# Somebody else may run the member, and it must not be able to fill our memory.
_MOST_REPLY_BYTES = 512 * 1024 * 1024


def down(cluster: str, cause: str) -> ClusterUnavailable:
    return ClusterUnavailable(f"Cluster {cluster} is down. {cause}", reason=DOWN)


class MemberConnection(Connection):
    """Lists and watches go on trying during an outage. The requests of passes are refused."""

    def __init__(
        self, name: str, config: ClientConfig, timeout: float, on_change: Callable[[], None]
    ) -> None:
        super().__init__(config, _REQUEST_SECONDS, _MOST_REPLY_BYTES)
        self.prober = Prober(self._probe, self.identity, timeout, on_change)
        self.probe_path = "/api"
        """Once a kind is watched, an object of that kind, so that a dead etcd shows too."""
        self._name = name

    async def aclose(self) -> None:
        """Passes of objects at home may still hold a client. They are woken for what comes next."""
        message = f"The connection to cluster {self._name} was closed."
        self.prober.stop(ClusterUnavailable(message, reason=CONNECTING))
        await super().aclose()

    def swap_credentials(self, config: ClientConfig) -> None:
        """Open watches go on. Raises SetupError, and then keeps the old ones."""
        self._credentials = credentials_for(config)

    async def request(self, method: str, path: str, **options: Any) -> bytes:
        if not is_in_a_pass():
            return await super().request(method, path, **options)
        prober = self.prober
        if prober.error is None:
            timer = asyncio.get_running_loop().call_later(_SUSPECT_SECONDS, prober.ask)
            with prober.until_down():
                try:
                    return await super().request(method, path, **options)
                except ApiError as error:
                    if suggests_outage(error):
                        await prober.check()
                    if prober.error is None:
                        raise
                finally:
                    timer.cancel()
        if isinstance(closed := prober.error, ClusterUnavailable):
            raise ClusterUnavailable(closed.message, reason=closed.reason)
        raise down(self._name, prober.error.message if prober.error else "")

    async def _probe(self) -> bytes:
        """One refusal for overload is no outage. If they last, the probe runs out of time."""
        while True:
            try:
                return await self.request("GET", self.probe_path, retry=False)
            except ApiError as error:
                if error.status != 429:
                    raise
            await asyncio.sleep(_SUSPECT_SECONDS)
