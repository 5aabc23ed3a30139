import gc
import types
import weakref

import pytest

from reconcilekit.runtime.process.gc_tuning import SLOW_SECONDS, THAW_SECONDS, GcFreezer


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collection():
    """Tells a GcFreezer of a collection that took so long."""
    clock = types.SimpleNamespace(now=0.0)
    freezer = GcFreezer(lambda: clock.now, lambda: clock.now)

    def collection(seconds, *, after=0, generation=2):
        clock.now += after
        freezer("start", {"generation": generation})
        clock.now += seconds
        freezer("stop", {"generation": generation})

    yield collection
    gc.unfreeze()


def test_quick_and_young_collections_freeze_nothing(collection):
    frozen = gc.get_freeze_count()
    collection(SLOW_SECONDS / 2)
    collection(2 * SLOW_SECONDS, generation=1)
    assert gc.get_freeze_count() <= frozen


def test_a_cycle_that_was_frozen_is_collected_after_the_thaw(collection):
    cycle = Cycle()
    alive = weakref.ref(cycle)
    collection(2 * SLOW_SECONDS)
    del cycle

    collection(2 * SLOW_SECONDS, after=THAW_SECONDS / 2)
    gc.collect()
    assert alive()

    collection(2 * SLOW_SECONDS, after=THAW_SECONDS / 2)
    gc.collect()
    assert not alive()
