"""The steps of a trial in which each write goes through a mutator and a validator."""

import asyncio
import base64
import contextlib
import itertools
import json
import socket
import ssl
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import aiohttp
import attrs

from benchmarks.ipc.pass_counts import new_pass_counts
from benchmarks.ipc.process import operator_process
from benchmarks.kinds.widgets import Widgets
from benchmarks.parameters import KOPF, RECONCILEKIT, TrialFailed
from benchmarks.trials.cost import CostProcess, CostTrial
from reconcilekit import Key
from reconcilekit.concurrency import background_tasks
from reconcilekit.testing.certificates import Authority

_MODULES = {RECONCILEKIT: "benchmarks.operators.admission", KOPF: "benchmarks.kopf.admission"}
_STEPS = {"mutate": "mutating", "validate": "validating"}
_NEW = Key("default", "new")
_LOOK_SECONDS = 0.01
_WRITES_AT_ONCE = 16


@attrs.frozen
class Restart:
    """The seconds that each review and each write took, until every object had had its pass."""

    running: CostProcess
    seconds_to_listen: float
    reviews: list[float]
    writes: list[float]


@attrs.define
class AdmissionTrial(CostTrial):
    """Its writes are dry runs, so that they cause reviews and no passes."""

    _port: int = attrs.field(init=False)
    _folder: str = attrs.field(init=False)
    _session: aiohttp.ClientSession = attrs.field(init=False)
    _review: bytes = attrs.field(init=False)

    @property
    def _group(self) -> str:
        assert isinstance(self.cluster.kind, Widgets)
        return self.cluster.kind.group

    @contextlib.asynccontextmanager
    async def webhooks_configured(self) -> AsyncIterator[None]:
        """Both contenders get the same configurations, and the same sort of certificate."""
        authority = Authority()
        pem = authority.certificate
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._review = json.dumps(self._review_of(await self._create(edit=0))).encode()
        for step, adjective in _STEPS.items():
            path = f"/apis/admissionregistration.k8s.io/v1/{adjective}webhookconfigurations"
            await self.cluster.request("POST", path, self._configuration(step, pem))
        trust = aiohttp.TCPConnector(ssl=ssl.create_default_context(cadata=pem), limit=0)
        with tempfile.TemporaryDirectory() as self._folder:
            for name, text in zip(("tls.crt", "tls.key"), authority.issue_server(), strict=True):
                Path(self._folder, name).write_text(text)
            async with aiohttp.ClientSession(connector=trust) as self._session:
                # Until the API server has loaded them, it stores without asking.
                with contextlib.suppress(TrialFailed):
                    while await self._create(edit=0):
                        await asyncio.sleep(_LOOK_SECONDS)
                yield

    @contextlib.asynccontextmanager
    async def restarted(self) -> AsyncIterator[Restart]:
        """Starts the operator, and sends reviews and writes from the moment that it listens."""
        with new_pass_counts(self.setup.objects) as counts:
            arguments = [self._group, self.setup.workers, counts.path, self._port, self._folder]
            module, began = _MODULES[self.contender], time.monotonic()
            async with operator_process(
                module, list(map(str, arguments)), self.kubeconfig, print
            ) as process:
                await self._wait_listening()
                listened = time.monotonic() - began

                def until_all_passed() -> Iterable[object]:
                    return itertools.chain([True], iter(lambda: 0 in counts.read(), False))

                reviews, writes = await asyncio.gather(
                    self._timed(self._send_review, until_all_passed()),
                    self._timed(self._write, until_all_passed()),
                )
                running = CostProcess(process, counts, time.monotonic() - began, 0)
                await self._check_denial()
                yield Restart(running, listened, reviews, writes)

    async def cpu_seconds_a_review(self, running: CostProcess, *, in_a_flood: bool) -> float:
        writes = round(self.setup.window_seconds * self.setup.edits_a_second)
        counted, remaining = await self._count_reviews(), iter(range(writes))
        cpu_seconds = await running.cpu_seconds_when_quiet()

        async def write_remaining() -> None:
            for _ in remaining:
                await self._write()

        if in_a_flood:
            await asyncio.gather(*(write_remaining() for _ in range(_WRITES_AT_ONCE)))
        else:
            await self._timed(self._write, remaining)
        used = await running.cpu_seconds_when_quiet() - cpu_seconds
        if (reviews := await self._count_reviews() - counted) != len(_STEPS) * writes:
            raise TrialFailed(f"the API server counted {reviews:g} reviews for {writes} writes")
        return used / reviews

    async def _timed(
        self, send: Callable[[], Awaitable[None]], beats: Iterable[object]
    ) -> list[float]:
        """Sends on each beat without waiting for replies, so a stall meets all that are due."""
        seconds: list[float] = []

        async def time_one() -> None:
            sent = time.monotonic()
            await send()
            seconds.append(time.monotonic() - sent)

        began = time.monotonic()
        async with background_tasks(wait=True) as tasks:
            for number, _ in enumerate(beats, 1):
                tasks.start_soon(time_one)
                await asyncio.sleep(began + number / self.setup.edits_a_second - time.monotonic())
        return seconds

    async def _wait_listening(self) -> None:
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                _, writer = await asyncio.open_connection("127.0.0.1", self._port)
                writer.close()
                return
            await asyncio.sleep(_LOOK_SECONDS)

    async def _create(self, *, edit: int) -> Any:
        kind = self.cluster.kind
        manifest = kind.manifest(_NEW)
        manifest["spec"]["edit"] = edit
        path = f"{kind.path_in(_NEW.namespace)}?dryRun=All"
        return await self.cluster.request("POST", path, manifest)

    async def _write(self) -> None:
        if (await self._create(edit=0))["spec"]["edit"] != 1:
            raise TrialFailed("a write was not mutated")

    async def _send_review(self) -> None:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(
            self._url("mutate"), data=self._review, headers=headers, raise_for_status=True
        ) as reply:
            if "patch" not in (await reply.json())["response"]:
                raise TrialFailed("a review got no patch")

    async def _check_denial(self) -> None:
        try:
            await self._create(edit=-1)
        except TrialFailed as refusal:
            if "is negative" in str(refusal):
                return
        raise TrialFailed("a bad write was not denied")

    async def _count_reviews(self) -> float:
        metric = "apiserver_admission_webhook_request_total"
        return await self.cluster.sum_metric(metric, name=self._group)

    def _url(self, step: str) -> str:
        return f"https://127.0.0.1:{self._port}/{step}-widget"

    def _configuration(self, step: str, authority: str) -> dict[str, Any]:
        rule = {"apiGroups": [self._group], "apiVersions": ["v1"], "resources": ["widgets"]}
        bundle = base64.b64encode(authority.encode()).decode()
        webhook = {
            "name": self._group,
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "rules": [rule | {"operations": ["CREATE"]}],
            "clientConfig": {"url": self._url(step), "caBundle": bundle},
        }
        return {"metadata": {"name": self._group}, "webhooks": [webhook]}

    def _review_of(self, widget: dict[str, Any]) -> dict[str, Any]:
        version = {"group": self._group, "version": "v1"}
        request = {
            "uid": "0",
            "kind": version | {"kind": "Widget"},
            "resource": version | {"resource": "widgets"},
            "name": _NEW.name,
            "namespace": _NEW.namespace,
            "operation": "CREATE",
            "userInfo": {"username": "driver"},
            "object": widget,
            "dryRun": True,
        }
        return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request}
