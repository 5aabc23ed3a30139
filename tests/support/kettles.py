"""An operator with webhooks, whose kind has two versions. Tests run it as pods."""

import os
import time
from pathlib import Path

import attrs
import msgspec
from aiohttp import web

import reconcilekit as rk
from reconcilekit.runtime.webhooks import keeper, rotation

GROUP = "kitchen.example.com"


@attrs.define
class KettleSpecV1:
    litres: int = 0


@attrs.define
class KettleSpec:
    volume: int = 0
    colour: str | None = None


@attrs.define
class KettleStatus:
    seen: int | None = None


@rk.resource(group=GROUP, version="v1", kind="Kettle")
class KettleV1(rk.Resource):
    spec: KettleSpecV1
    status: KettleStatus = attrs.Factory(KettleStatus)


@rk.resource(group=GROUP, version="v2", storage=True)
class Kettle(rk.Resource):
    spec: KettleSpec
    status: KettleStatus = attrs.Factory(KettleStatus)


def up(wire):
    if "litres" in wire.get("spec", {}):
        wire["spec"]["volume"] = wire["spec"].pop("litres")


def down(wire):
    if "volume" in wire.get("spec", {}):
        wire["spec"]["litres"] = wire["spec"].pop("volume")


class KettleReconciler(rk.Reconciler[Kettle]):
    async def reconcile(self, kettle, ctx):
        kettle.status.seen = kettle.spec.volume


class KettleWebhook(rk.Webhook[Kettle]):
    async def mutate(self, kettle, request):
        kettle.spec.colour = kettle.spec.colour or "steel"

    async def validate(self, kettle, request):
        if kettle.spec.volume < 0:
            raise rk.Denied("cannot be negative", field="spec.volume")


manager = rk.Manager()
manager.add(KettleReconciler())
manager.add_webhook(KettleWebhook())
manager.add_conversion(KettleV1, Kettle, up=up, down=down)


def _follow_the_tests_clock(file):
    """Years pass as the test says. Backdating keeps each certificate valid for the API server."""
    keeper.clock = lambda: time.time() + float(file.read_text())
    keeper.POLICY = msgspec.structs.replace(rotation.Policy(), backdating=15 * 365 * 86_400)
    keeper.CHECK_SECONDS = 0.2


def _close_each_connection():
    """An open connection would hide a certificate that the API server does not trust."""
    init = web.Response.__init__

    def closing(self, *args, **options):
        init(self, *args, **options)
        self.force_close()

    web.Response.__init__ = closing


if clock_file := os.environ.get("KETTLES_CLOCK"):
    _follow_the_tests_clock(Path(clock_file))
    _close_each_connection()
