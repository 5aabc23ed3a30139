"""The part of an `Explanation` that says where an object stands."""

from typing import Any

from reconcilekit.runtime.sharding.handover import Handover

Facts = dict[str, Any]


def in_state(state: str, detail: str = "") -> Facts:
    return {"state": state, "detail": detail}


def where_else(handover: Handover, slot: int) -> Facts:
    """For a slot that this replica does not serve."""
    holder = handover.holder_of(slot)
    if holder is None:
        return in_state("between replicas", "No replica holds its slot.")
    if handover.holds(slot):
        return in_state(
            "between replicas",
            "This replica holds it, but is loading it, draining it or waiting out a new Lease.",
        )
    return in_state("on another replica") | {"replica": holder}
