"""Cuts the reference cycles of a member that was let go, so that its memory is freed at once.

What has lived for a while is frozen, and the garbage collector may never look at it again.
"""

import inspect

from reconcilekit.cache.informer import SharedInformer


def drop_callbacks(*parts: object) -> None:
    """For parts that have stopped. The methods of others that they were given now do nothing."""
    for part in parts:
        for name in list(getattr(part, "__dict__", None) or getattr(part, "__slots__", ())):
            if inspect.ismethod(getattr(part, name)):
                setattr(part, name, _nothing)


def dismantle(informer: SharedInformer) -> None:
    """For one whose reflectors have ended."""
    scope = informer.scope
    for held in (informer.subscribers, scope.relisters, scope.reflectors, scope.parked):
        held.clear()
    scope.wide = None
    drop_callbacks(scope, informer.writes)


def _nothing(*_: object) -> None:
    return None
