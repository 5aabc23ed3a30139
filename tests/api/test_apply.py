"""An apply stores the text that it was given, and takes away what it no longer sends."""

import base64

import pytest
from kubernetes_asyncio.client import V1ConfigMap, V1ObjectMeta, V1Secret

import reconcilekit as rk


async def test_every_character_of_the_basic_plane_survives(client, namespace):
    characters = [chr(code) for code in range(0x10000) if not 0xD800 <= code <= 0xDFFF]
    data = {"all": f"{' '.join(characters)} \U0001f600 \\u0085"}
    metadata = V1ObjectMeta(name="text", namespace=namespace)
    assert (await client.apply(V1ConfigMap(metadata=metadata, data=data))).data == data


async def test_a_key_that_is_dropped_from_string_data_goes(client, namespace):
    metadata = V1ObjectMeta(name="logins", namespace=namespace)
    first = V1Secret(metadata=metadata, data={"keep": "eA=="}, string_data={"keep": "é", "go": ""})
    assert (await client.apply(first)).data == {
        "keep": base64.b64encode("é".encode()).decode(),
        "go": "",
    }
    assert first.string_data == {"keep": "é", "go": ""}
    second = V1Secret(metadata=metadata, string_data={"keep": "a"})
    assert (await client.apply(second)).data == {"keep": "YQ=="}
    assert not (await client.apply(V1Secret(metadata=metadata, string_data={}))).data


async def test_string_data_that_is_not_text_is_refused(client, namespace):
    metadata = V1ObjectMeta(name="port", namespace=namespace)
    with pytest.raises(rk.ApiError, match="stringData"):
        await client.apply(V1Secret(metadata=metadata, string_data={"port": 5432}))
