import asyncio
import json

import pytest

import reconcilekit as rk
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Forbidden, Gone, Unreachable
from reconcilekit.api.listwatch import list_pages, watch
from reconcilekit.model.nesting import CUT_MARK
from reconcilekit.model.selector import Selector
from tests.api.helpers import config_map
from tests.support.waiting import eventually

CONFIG_MAPS = ApiResource("v1", "ConfigMap", "configmaps", namespaced=True, has_status=False)


def parsed(raw):
    return json.loads(bytes(raw))


def names(page):
    return [parsed(item)["metadata"]["name"] for item in page.items]


@pytest.fixture
def pages(proxied, namespace):
    async def pages(**options):
        listing = list_pages(proxied._rest.connection, CONFIG_MAPS, namespace=namespace, **options)
        return [page async for page in listing]

    return pages


@pytest.fixture
async def watching(proxy, proxied, namespace, pages):
    [page] = await pages()
    proxy.requests.clear()

    def watching(**options):
        defaults = {"resource_version": page.resource_version, "timeout_seconds": 60}
        return watch(
            proxied._rest.connection, CONFIG_MAPS, namespace=namespace, **defaults | options
        )

    return watching


async def take(batches, count):
    events = []
    while len(events) < count:
        events += [event for event in await anext(batches) if event.type != "BOOKMARK"]
    return events


async def drain(batches):
    return [event async for batch in batches for event in batch]


async def test_pages_share_one_version_and_items_state_their_kind(client, namespace, pages):
    for name in "abcde":
        await client.create(config_map(name, namespace))

    found = await pages(page_size=2)

    assert [names(page) for page in found] == [["a", "b"], ["c", "d"], ["e"]]
    assert [page.first for page in found] == [True, False, False]
    assert len({page.resource_version for page in found}) == 1
    item = parsed(next(iter(found[2].items)))
    assert (item["apiVersion"], item["kind"]) == ("v1", "ConfigMap")


async def test_pages_grow_with_the_list_and_shrink_for_large_objects(
    client, namespace, pages, monkeypatch
):
    for number in range(15):
        await client.create(config_map(f"n{number:02}", namespace))

    assert [len(page.items) for page in await pages(page_size=1)] == [1] * 8 + [2, 2, 3]

    monkeypatch.setattr("reconcilekit.api.listwatch._PAGE_BYTES", 100)
    assert [len(page.items) for page in await pages(page_size=12)] == [12, 1, 1, 1]


async def test_an_expired_continue_token_starts_over_unpaged(client, namespace, pages, proxy):
    for name in "abc":
        await client.create(config_map(name, namespace))
    proxy.answer(410, where=lambda request: "continue" in request.query)

    found = await pages(page_size=1)

    assert [(page.first, names(page)) for page in found] == [(True, ["a"]), (True, list("abc"))]


async def test_a_selector_and_metadata_only_apply_to_lists_and_watches(
    client, namespace, pages, watching
):
    options = {"selector": Selector.parse("tier in (web)"), "metadata_only": True}
    await client.create(config_map("a", namespace))
    await client.create(config_map("b", namespace, labels={"tier": "web"}, size="1"))

    [page] = await pages(**options)
    async with watching(**options) as batches:
        [event] = await take(batches, 1)

    assert names(page) == ["b"]
    assert parsed(event.object)["metadata"]["name"] == "b"
    assert "data" not in parsed(next(iter(page.items))) | parsed(event.object)


async def test_a_watch_delivers_changes_in_order_however_large(client, namespace, watching, proxy):
    async with watching() as batches:
        created = await client.create(config_map("a", namespace))
        await client.patch(created, {"data": {"text": "<" * 900_000}})
        await client.delete(created)
        events = await take(batches, 3)

    assert [event.type for event in events] == ["ADDED", "MODIFIED", "DELETED"]
    assert len(parsed(events[1].object)["data"]["text"]) == 900_000
    await eventually(lambda: not proxy.open_watches())


async def test_a_watch_ends_cleanly_at_its_timeout(watching):
    async with watching(timeout_seconds=1) as batches:
        assert {event.type for event in await drain(batches)} <= {"BOOKMARK"}


async def test_bookmarks_are_asked_for_and_passed_on(watching, proxy):
    async with watching() as batches:
        proxy.end_watches(last_bytes=b'{"type":"BOOKMARK","object":{}}\n')
        assert {event.type for event in await drain(batches)} == {"BOOKMARK"}
    assert proxy.requests[0].query["allowWatchBookmarks"] == "true"


async def test_an_event_too_deep_to_parse_is_cut_and_marked(watching, proxy):
    deep = b"[" * 200_000 + b"]" * 200_000
    async with watching() as batches:
        proxy.end_watches(last_bytes=b'{"type":"ADDED","object":{"spec":' + deep + b"}}\n")
        [event] = await anext(batches)
        assert CUT_MARK in bytes(event.object)


async def test_held_bytes_arrive_once_released(client, namespace, watching, proxy):
    async with watching() as batches:
        hold = proxy.hold_watches()
        await client.create(config_map("a", namespace))
        await eventually(lambda: hold.hits)
        hold.release()
        assert await take(batches, 1)


async def test_an_error_event_is_raised_after_the_events_before_it(watching, proxy):
    async with watching() as batches:
        proxy.end_watches(status=410, last_bytes=b'{"type":"ADDED","object":{}}\n')
        assert [event.type for event in await anext(batches)] == ["ADDED"]
        with pytest.raises(Gone):
            await anext(batches)


async def test_an_error_event_carries_its_causes(watching, proxy):
    async with watching() as batches:
        proxy.end_watches(status=504, cause="ResourceVersionTooLarge")
        with pytest.raises(ApiError) as raised:
            await drain(batches)
    assert (raised.value.status, raised.value.causes) == (504, ("ResourceVersionTooLarge",))


@pytest.mark.parametrize(
    "fault",
    [
        lambda proxy: proxy.cut_watches(),
        lambda proxy: proxy.cut_watches(mid_line=True),
        lambda proxy: proxy.end_watches(last_bytes=b'{"type":"ADD'),
        lambda proxy: proxy.end_watches(last_bytes=b"<html>\n"),
        lambda proxy: proxy.refuse(),
    ],
    ids=["cut", "cut mid-line", "ended mid-line", "garbled", "server gone"],
)
async def test_a_broken_stream_is_unreachable_and_gives_no_event(watching, proxy, fault):
    async with watching() as batches:
        fault(proxy)
        with pytest.raises(Unreachable):
            await anext(batches)


async def test_a_silent_stream_is_given_up_just_past_its_timeout(watching, proxy, monkeypatch):
    monkeypatch.setattr("reconcilekit.api.listwatch.WATCH_GRACE_SECONDS", 0.5)
    async with watching(timeout_seconds=1) as batches:
        proxy.silence_watches()
        with pytest.raises(Unreachable, match=r"went silent.* 1\.5 s"):
            await drain(batches)


@pytest.mark.parametrize(
    ("status", "html", "cls"),
    [(429, False, ApiError), (502, True, ApiError), (403, True, Forbidden)],
)
async def test_a_refused_watch_is_never_entered_or_retried(watching, proxy, status, html, cls):
    proxy.answer(status, html=html, retry_after=2)
    with pytest.raises(cls, match="Cannot watch configmaps") as raised:
        async with watching():
            pytest.fail("entered")
    assert (raised.value.status, raised.value.retry_after) == (status, 2)
    assert len(proxy.requests) == 1


async def test_a_watch_that_is_left_has_closed_its_socket_before_the_loop_ends(
    control_plane, namespace
):
    async def watch_briefly():
        async with (
            rk.Client.connect(kubeconfig=control_plane.kubeconfig) as client,
            rk.Informer(client, rk.Untyped.of("v1", "ConfigMap"), namespaces=[namespace]),
        ):
            transports = list(asyncio.get_running_loop()._transports.values())
        return [transport.get_extra_info("socket") for transport in transports]

    for _ in range(10):
        sockets = await asyncio.to_thread(asyncio.run, watch_briefly())
        assert {one.fileno() for one in sockets} == {-1}
