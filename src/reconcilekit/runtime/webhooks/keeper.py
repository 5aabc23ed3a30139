"""Keeps the shared Secret, the injected bundles and this replica's certificate in step.

Every replica does this, with no leader: each write names the resourceVersion that it was decided
on, so of those that race one wins, and the others read what it wrote.
"""

import base64
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import msgspec

from reconcilekit.api.discovery import ApiResource
from reconcilekit.api.errors import ApiError, Conflict, Forbidden, NotFound
from reconcilekit.api.listwatch import watch
from reconcilekit.api.rest import RestClient
from reconcilekit.api.write import JSON_PATCH, MERGE_PATCH, Write
from reconcilekit.concurrency import background_tasks
from reconcilekit.model.errors import SetupError
from reconcilekit.model.key import Key
from reconcilekit.runtime.webhooks.endpoint import Service
from reconcilekit.runtime.webhooks.injection import Injectable, injection_patch
from reconcilekit.runtime.webhooks.issuing import X509Issuer
from reconcilekit.runtime.webhooks.rotation import Pair, Policy, Rotation, State
from reconcilekit.runtime.webhooks.secret_format import KEY, decode_state, encode_state
from reconcilekit.telemetry.logs import get_logger

POLICY = Policy()
clock: Callable[[], float] = time.time

_SECRETS = ApiResource("v1", "Secret", "secrets", True, False)
# Watches tell of every change, so this is only for the steps that time brings.
CHECK_SECONDS = 300.0
_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 30.0
_WATCH_SECONDS = 600
_MOST_STEPS = 10


class Keeper:
    """One replica's part. It calls `serve` with each new leaf."""

    def __init__(
        self,
        client: RestClient,
        service: Service,
        injectables: Sequence[Injectable],
        serve: Callable[[Pair], None],
    ) -> None:
        self._client = client
        self._service = service
        self._injectables = injectables
        self._serve = serve
        self._secret = Key(service.namespace, service.secret)
        self._rotation = Rotation(service.host, X509Issuer(), POLICY)
        self._state: State | None = None
        self._changed = anyio.Event()
        self._missing: set[Injectable] = set()

    async def start(self) -> None:
        """Returns with a certificate to serve. A bundle that could not be injected can wait."""
        try:
            await self._settle()
        except ApiError as error:
            if self._state is not None:
                return
            advice = "Apply what `reconcilekit manifests` prints, which has the RBAC for it."
            raise SetupError(
                f"Cannot keep the webhooks' certificates in the Secret {self._secret}: {error} "
                + (advice if isinstance(error, Forbidden | NotFound) else "Try again.")
            ) from None

    async def run(self) -> None:
        async with background_tasks() as tasks:
            tasks.start_soon(self._watch, _SECRETS, self._secret)
            for one in self._injectables:
                tasks.start_soon(self._watch, one.resource, Key("", one.name))
            pause = _PAUSE_SECONDS
            while True:
                self._changed = anyio.Event()
                try:
                    await self._settle()
                except (ApiError, SetupError) as error:
                    get_logger().error("cannot keep the webhooks' certificates", error=str(error))
                    wait = pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                else:
                    wait, pause = CHECK_SECONDS, _PAUSE_SECONDS
                await anyio.sleep(_PAUSE_SECONDS)  # Somebody may be undoing each injection.
                with anyio.move_on_after(wait):
                    await self._changed.wait()

    async def _settle(self) -> None:
        for _ in range(_MOST_STEPS):
            with contextlib.suppress(Conflict):
                if not await self._step():
                    return
        raise Conflict("Another program keeps changing the Secret, or the caBundle that we set.")

    async def _step(self) -> bool:
        """Returns whether it wrote. One object's failure holds up neither the rest nor the leaf."""
        errors: list[ApiError] = []
        # These before the Secret: then no bundle in them is newer than the one that we would set.
        found = await self._read_injectables(errors)
        secret = await self._read_secret()
        encoded = (secret.get("data") or {}).get(KEY, "")
        stored = decode_state(base64.b64decode(encoded), str(self._secret))
        if encoded and stored is None:
            get_logger().warning("replacing damaged certificates", secret=str(self._secret))
        if stored is not None:
            is_injected = not (errors or self._patches(found, stored))
            state = self._rotation.advance(stored, clock(), is_injected=is_injected)
        elif self._state is not None:
            state = self._rotation.after_loss(self._state, clock())
        else:
            state = self._rotation.first(clock())
        if state != stored:
            await self._store(state, secret["metadata"]["resourceVersion"])
        if self._state is None or state.leaf != self._state.leaf:
            self._serve(state.leaf)
        self._state = state
        patches = self._patches(found, state)
        for one, patch in patches.items():
            try:
                write = Write(one.resource, Key("", one.name), "patch", patch, JSON_PATCH)
                await self._client.write(write)
                get_logger().info("updated for the certificate bundle", object=str(one))
            except ApiError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return state != stored or bool(patches)

    def _patches(self, found: dict[Injectable, Any], state: State) -> dict[Injectable, Any]:
        return {
            one: patch
            for one, obj in found.items()
            if (patch := injection_patch(obj, self._service, state.bundle))
        }

    async def _read_injectables(self, errors: list[ApiError]) -> dict[Injectable, Any]:
        """One that is missing is never made: it would outlive an uninstall, and block writes."""
        found, missing = {}, set()
        for one in self._injectables:
            try:
                found[one] = await self._read(one.resource, Key("", one.name))
            except NotFound:
                missing.add(one)
            except ApiError as error:
                errors.append(error)
        for one in missing - self._missing:
            get_logger().warning("its webhooks are not called until this exists", missing=str(one))
        self._missing = missing
        return found

    async def _read_secret(self) -> Any:
        try:
            return await self._read(_SECRETS, self._secret)
        except NotFound:
            # An apply, since RBAC can limit that to one name. It is empty, so it erases nothing
            # that another replica has stored meanwhile.
            labels = {"app.kubernetes.io/name": self._service.name}
            metadata = {"name": self._secret.name, "labels": labels}
            empty = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
            write = self._client.apply_write(_SECRETS, self._secret, empty)
            return msgspec.json.decode(await self._client.write(write))

    async def _read(self, resource: ApiResource, key: Key) -> Any:
        return msgspec.json.decode(await self._client.read(resource, key, live=True))

    async def _store(self, state: State, version: str) -> None:
        data = {KEY: base64.b64encode(encode_state(state)).decode()}
        patch = {"metadata": {"resourceVersion": version}, "data": data}
        await self._client.write(Write(_SECRETS, self._secret, "patch", patch, MERGE_PATCH))
        get_logger().info("stored the webhooks' certificates", secret=str(self._secret))

    async def _watch(self, resource: ApiResource, key: Key) -> None:
        pause = _PAUSE_SECONDS
        while True:
            try:
                async with watch(
                    self._client.connection,
                    resource,
                    resource_version="",
                    namespace=key.namespace,
                    field_selector=f"metadata.name={key.name}",
                    metadata_only=True,
                    timeout_seconds=_WATCH_SECONDS,
                ) as batches:
                    self._changed.set()  # It may have been deleted between two watches.
                    async for events in batches:
                        pause = _PAUSE_SECONDS
                        if any(event.type != "BOOKMARK" for event in events):
                            self._changed.set()
            except ApiError as error:
                get_logger().warning("cannot watch", kind=resource.kind, error=str(error))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            await anyio.sleep(pause)
