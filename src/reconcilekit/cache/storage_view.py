"""Lets an informer of any version read the storage version, and convert it here.

The API server would call the webhook for each object, and fail the whole list if one fails.
"""

from collections.abc import Iterable

import anyio.lowlevel
import attrs
import msgspec

from reconcilekit.api.discovery import ApiResource, Discovery
from reconcilekit.api.errors import KindNotServed
from reconcilekit.api.listwatch import Page, WatchEvent
from reconcilekit.model.codec import UNCONVERTIBLE, codec_for
from reconcilekit.model.conversion import Conversion
from reconcilekit.model.crd import storage_class
from reconcilekit.model.nesting import CUT_MARK
from reconcilekit.model.versions import (
    ConversionError,
    Versions,
    conversion_failure,
    versions_by_kind,
)
from reconcilekit.telemetry.logs import get_logger

_ITEMS_WITHOUT_PAUSE = 16


@attrs.frozen
class StorageView:
    """One version of a kind, as made from the version that is `stored`."""

    versions: Versions
    api_version: str
    stored: str

    async def source(self, discovery: Discovery, wanted: ApiResource) -> ApiResource:
        """What to list and watch. The cluster's CRD may be older than the program."""
        try:
            return await discovery.resolve(self.stored, wanted.kind)
        except KindNotServed:
            return wanted

    async def page(self, page: Page) -> Page:
        items = []
        for item in page.items:
            items.append(self._converted(item))
            if len(items) % _ITEMS_WITHOUT_PAUSE == 0:
                await anyio.lowlevel.checkpoint()
        return attrs.evolve(page, items=items)

    def events(self, events: list[WatchEvent]) -> list[WatchEvent]:
        return [
            one if one.type == "BOOKMARK" else WatchEvent(one.type, self._converted(one.object))
            for one in events
        ]

    def _converted(self, item: msgspec.Raw) -> msgspec.Raw:
        """An object that fails keeps its metadata, so that it fails alone and is not deleted."""
        wire = msgspec.json.decode(item)
        if wire["apiVersion"] != self.stored:  # Metadata alone, or in the wanted version already.
            return item
        try:
            if CUT_MARK in bytes(item):
                raise conversion_failure(wire, self.api_version, "it is nested too deeply")
            wire = self.versions.convert(wire, self.api_version)
        except ConversionError as error:
            get_logger().error("a conversion failed", error=str(error), exc_info=error.__cause__)
            header = {"apiVersion": self.api_version, "kind": wire["kind"]}
            wire = header | {"metadata": wire["metadata"], UNCONVERTIBLE: str(error)}
        # Sorted, as the API server sends it.
        return msgspec.Raw(msgspec.json.encode(wire, order="deterministic"))


def storage_views(conversions: Iterable[Conversion]) -> dict[tuple[str, str], StorageView]:
    """For each version but the stored one, by apiVersion and kind."""
    views = {}
    for (_, kind), versions in versions_by_kind(conversions).items():
        if cls := storage_class(versions.classes.values()):
            stored = codec_for(cls).api_version
            for api_version in versions.classes.keys() - {stored}:
                views[api_version, kind] = StorageView(versions, api_version, stored)
    return views
