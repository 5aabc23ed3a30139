"""Stands in for the kubelet and kube-proxy, on loopback: runs pods, and is their Service."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import aiohttp
import anyio
import yaml
from click.testing import CliRunner

from reconcilekit.cli import main
from reconcilekit.concurrency import background_tasks
from tests.support.waiting import eventually


def manifests(target, *flags):
    with mock.patch.object(sys, "path", list(sys.path)):
        done = CliRunner().invoke(main, ["manifests", target, "--image=operator:1", *flags])
    assert done.exit_code == 0, done.output
    return list(yaml.safe_load_all(done.stdout))


def over_loopback(documents, port):
    """The manifests as text, with a Service that leads to `port` on this machine."""

    def rewrite(node):
        if node.get("kind") == "Service":
            return node | {"spec": {"type": "ExternalName", "externalName": "localhost"}}
        # The API server dials the port that the webhook names, whatever the Service says.
        return node | {"port": port} if {"namespace", "name", "path", "port"} <= set(node) else node

    return yaml.safe_dump_all(json.loads(json.dumps(documents), object_hook=rewrite))


class Pod:
    def __init__(self, name, target, container, log, env):
        self.log, self.container, self.is_ready, self.connections = log, container, False, 0
        own = {one["name"]: one.get("value", name) for one in container["env"]}
        ports = {one["name"]: f":{one['containerPort']}" for one in container["ports"]}
        for variable, port in (("HTTP", "http"), ("WEBHOOK_ADDRESS", "webhooks")):
            assert own[f"RECONCILEKIT_{variable}"] == ports[port]
            own[f"RECONCILEKIT_{variable}"] = "127.0.0.1:0"
        self.probing = anyio.CancelScope()
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "reconcilekit", "run", target],
                cwd=Path(__file__).parents[2],
                env=os.environ | own | env,
                stderr=file,
            )

    def port(self, name):
        event = {"http": "listening", "webhooks": "serving webhooks"}[name]
        lines = self.log.read_text().split("\n")[:-1]
        return next((json.loads(one)["port"] for one in lines if f'"{event}"' in one), None)

    async def answers(self, path):
        assert self.process.poll() is None
        if port := self.port("http"):
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}{path}") as response:
                return response.ok
        return False

    def kill(self):
        self.probing.cancel()
        self.is_ready = False
        self.process.kill()

    async def wait_running(self):
        await eventually(lambda: self.answers("/readyz"), timeout=120, every=0.1)


class Service:
    """Hands each connection to the next pod whose readiness probe passes, or else drops it."""

    def __init__(self, folder, tasks):
        self.pods, self.port = [], None
        self._folder, self._tasks, self._turns = folder, tasks, itertools.count()

    def start_pod(self, target, container, **env):
        name = f"pod-{len(self.pods)}"
        self.pods.append(pod := Pod(name, target, container, self._folder / f"{name}.log", env))
        self._tasks.start_soon(self._probe, pod)
        return pod

    async def _probe(self, pod):
        with pod.probing:
            while True:
                pod.is_ready = await pod.answers(pod.container["readinessProbe"]["httpGet"]["path"])
                await anyio.sleep(0.2)

    async def forward(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            if ready := [pod for pod in self.pods if pod.is_ready]:
                pod = ready[next(self._turns) % len(ready)]
                pod.connections += 1
                back, forth = await asyncio.open_connection("127.0.0.1", pod.port("webhooks"))
                await asyncio.gather(_copy(reader, forth), _copy(back, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()


@contextlib.asynccontextmanager
async def loopback_service(folder):
    async with contextlib.AsyncExitStack() as stack, background_tasks() as tasks:
        service = Service(folder, tasks)
        stack.callback(_kill, service.pods)
        listener = await asyncio.start_server(service.forward, "127.0.0.1", 0)
        stack.callback(listener.close)
        service.port = listener.sockets[0].getsockname()[1]
        yield service


def _kill(pods):
    for pod in pods:
        pod.process.kill()
        pod.process.wait()
        print(f"--- {pod.log}\n{pod.log.read_text()}")  # Shown only if the test fails.
