import tracemalloc

import msgspec

from reconcilekit.api import listwatch
from tests.api.helpers import config_map
from tests.api.test_listwatch import CONFIG_MAPS, names


async def test_no_page_passes_the_limit_wherever_the_large_objects_are(
    client, namespace, monkeypatch
):
    monkeypatch.setattr(listwatch, "_PAGE_BYTES", 25_000)
    monkeypatch.setattr(listwatch, "_MOST_PAGE_BYTES", 50_000)
    sizes = {f"n{at:02}": size for at, size in enumerate([20_000] * 4 + [1] * 24 + [20_000] * 8)}
    for name, size in sizes.items():
        await client.create(config_map(name, namespace, text="x" * size))

    listing = listwatch.list_pages(client._rest.connection, CONFIG_MAPS, namespace=namespace)
    pages = [page async for page in listing]

    assert [name for page in pages for name in names(page)] == list(sizes)
    assert [page.first for page in pages] == [True] + [False] * (len(pages) - 1)
    assert max(sum(map(len, page.items)) for page in pages) <= 50_000


def test_stating_the_kind_copies_one_item_at_a_time():
    items = [msgspec.Raw(b'{"data":"%s"}' % (b"x" * 100_000))] * 50
    tracemalloc.start()
    try:
        typed = listwatch._with_type(items, CONFIG_MAPS, "server")
        assert sum(bytes(item).startswith(b'{"kind":"ConfigMap"') for item in typed) == 50
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
