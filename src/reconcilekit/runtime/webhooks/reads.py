"""The client that a review is given."""

import attrs

from reconcilekit.api.client import Client
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import Write
from reconcilekit.cache.client import CachedClient
from reconcilekit.runtime.cluster import Cluster
from reconcilekit.runtime.webhooks.review import Request


@attrs.define(eq=False, repr=False, on_setattr=attrs.setters.NO_OP)
class _ReviewClient(CachedClient):
    is_dry_run: bool = attrs.field(kw_only=True)

    async def write(self, write: Write) -> bytes:
        write.dry_run = write.dry_run or self.is_dry_run
        return await super().write(write)


def review_client(live: RestClient, home: Cluster | None, request: Request) -> Client:
    """`home` is `None` before the Manager has connected, and while the server drains."""
    shared = live.connection, live.discovery, live.schemas, live.field_manager
    return Client(
        _ReviewClient(
            *shared,
            request.namespace or live.namespace,
            informers=home.informers.by_kind if home else {},
            is_dry_run=request.dry_run,
        )
    )
