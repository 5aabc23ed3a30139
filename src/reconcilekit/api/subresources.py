"""Gets and creates subresources, whose bodies are not of their object's kind."""

from collections.abc import Mapping
from typing import Any

import msgspec

from reconcilekit.api.connection import ANY_TEXT
from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.responses import decode_reply
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import Write
from reconcilekit.model.encoding import to_json
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.model.untyped import Untyped

_NOT_JSON = {
    "log": "logs()",
    "proxy": "api_client()",
    **dict.fromkeys(("exec", "attach", "portforward"), "api_client(websocket=True)"),
}


async def get(rest: RestClient, resource: ApiResource, key: Key, name: str) -> dict[str, Any]:
    path = resource.path(key.namespace, key.name, _checked(resource, name))
    return decode_reply(await rest.connection.request("GET", path), dict, rest.connection.server)


async def create(
    rest: RestClient, resource: ApiResource, key: Key, name: str, body: object, *, dry_run: bool
) -> dict[str, Any]:
    document = to_json(body)
    if not (isinstance(document, dict) and isinstance(document.get("metadata", {}), dict)):
        raise SetupError(
            "body= takes a model or a dict, such as {'spec': {'expirationSeconds': 600}}, "
            f"and this {type(body).__name__} is neither."
        )
    # An eviction and a binding must repeat their pod's name.
    document["metadata"] = {"name": key.name, **document.get("metadata", {})}
    subresource = _checked(resource, name)
    write = Write(resource, key, "create", document, subresource=subresource, dry_run=dry_run)
    return decode_reply(await rest.write(write), dict, rest.connection.server)


async def locate_pod(
    rest: RestClient, pod: object, namespace: str | None
) -> tuple[ApiResource, Key]:
    """`pod` is an object or a name."""
    target, name = (Untyped.of("v1", "Pod"), pod) if isinstance(pod, str) else (pod, None)
    _, resource, key = await rest.locate(target, name, namespace)
    if (resource.api_version, resource.kind) != ("v1", "Pod"):
        raise SetupError(f"This call takes a pod or its name, not a {resource.kind}.")
    return resource, key


async def log_of(
    rest: RestClient, resource: ApiResource, key: Key, options: Mapping[str, object]
) -> str:
    params = {name: str(value) for name, value in options.items() if value is not None}
    path = resource.path(key.namespace, key.name, "log")
    text = await rest.connection.request("GET", path, params=params, accept=ANY_TEXT)
    return text.decode(errors="replace")


def is_of_kind(reply: bytes, resource: ApiResource) -> bool:
    return bool(msgspec.json.decode(reply).get("kind") == resource.kind)


def _checked(resource: ApiResource, name: object) -> str:
    # Without one, the path would be that of the object or its collection.
    if not (name and isinstance(name, str)):
        raise SetupError(f"{name!r} is no subresource. Give one such as 'scale' or 'token'.")
    if not resource.group and name in _NOT_JSON:
        raise SetupError(f"The subresource {name!r} is not JSON. Use client.{_NOT_JSON[name]}.")
    return name
