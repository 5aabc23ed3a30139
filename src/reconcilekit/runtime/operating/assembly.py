"""Connects a reconciler to the mirrors that it needs."""

import math
from typing import Any, NamedTuple

import anyio

from reconcilekit.api.client import Client
from reconcilekit.cache.mirror import Mirror
from reconcilekit.cache.mirrors import Mirrors
from reconcilekit.cache.reader import Cache
from reconcilekit.model.selector import Selector
from reconcilekit.runtime.authoring.batch import BatchReconciler
from reconcilekit.runtime.authoring.declaration import Declaration
from reconcilekit.runtime.authoring.reconciler import BaseReconciler, Reconciler
from reconcilekit.runtime.authoring.watch import Watch
from reconcilekit.runtime.controllers.batches import BatchWork
from reconcilekit.runtime.controllers.controller import Controller
from reconcilekit.runtime.controllers.objects import ObjectWork
from reconcilekit.runtime.controllers.options import Options
from reconcilekit.runtime.controllers.work import Work
from reconcilekit.runtime.operating.scope import describe_scope
from reconcilekit.runtime.operating.settings import Settings
from reconcilekit.runtime.passes.context import Workplace
from reconcilekit.runtime.passes.events import Recorder
from reconcilekit.runtime.passes.partition import Partition
from reconcilekit.runtime.passes.territory import Territory
from reconcilekit.telemetry.logs import get_logger
from reconcilekit.telemetry.metrics import Metrics


class Registration(NamedTuple):
    reconciler: BaseReconciler[Any]
    declaration: Declaration
    options: Options


async def build_controller(
    registration: Registration,
    settings: Settings,
    *,
    client: Client,
    mirrors: Mirrors,
    recorder: Recorder,
    territory: Territory,
    metrics: Metrics,
) -> Controller:
    reconciler, declaration, options = registration
    selector = Selector.parse(settings.selector)
    primary = await mirrors.get(declaration.codec, selector & options.selector, metadata_only=False)
    watched = [
        (
            watch,
            await mirrors.get(
                watch._codec,
                watch._selector,
                metadata_only=watch._metadata_only,
                optional=watch._optional,
            ),
        )
        for watch in declaration.watches
    ]
    used = list(dict.fromkeys([primary, *(mirror for _, mirror in watched)]))
    for watch, mirror in watched:
        if watch._to is None:
            mirror.field_managers |= {declaration.name, *declaration.takes_over}
    for index in declaration.indexes:
        kind = index._codec.api_version, index._codec.kind
        for mirror in used:
            if (mirror.api_version, mirror.kind) == kind and index not in mirror.indexes:
                mirror.indexes.append(index)
    _divide(territory.partition, primary, watched, isinstance(reconciler, BatchReconciler))
    workplace = Workplace(
        name=declaration.name,
        codec=declaration.codec,
        takes_over=declaration.takes_over,
        client=client,
        mirrors=mirrors,
        primary=primary,
        scope=describe_scope(primary, settings),
        cache=Cache(used),
        recorder=recorder,
        territory=territory,
        metrics=metrics,
        log=get_logger(controller=declaration.name),
        # The workers are the cap. anyio's default of 40 threads would be a hidden one.
        threads=anyio.CapacityLimiter(math.inf),
    )
    work: Work
    if isinstance(reconciler, BatchReconciler):
        work = BatchWork(reconciler, declaration, workplace, options)
    else:
        assert isinstance(reconciler, Reconciler)
        work = ObjectWork(reconciler, declaration, workplace, options)
    return Controller(reconciler, declaration, workplace, work, options, watched)


def _divide(
    partition: Partition, primary: Mirror, watched: list[tuple[Watch[Any], Mirror]], is_batch: bool
) -> None:
    """Every replica follows all of a batch's objects, to see them move between its batches."""
    (partition.store_whole if is_batch else partition.store_own)(primary)
    for watch, mirror in watched:
        if watch._to or is_batch:
            partition.store_whole(mirror)
        else:
            partition.store_children(mirror, of=primary)
