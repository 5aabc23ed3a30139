"""The Widgets of a fleet's members."""

import random
from typing import Any

from benchmarks.kinds.widgets import Widgets
from reconcilekit import Key

SHARED = "shared-"
"""Starts the name of a Widget that all members see. No pass writes to it."""
PROBE = "probe"
"""Names the Widget of each member whose edits take the pass time."""


class FleetWidgets(Widgets):
    """Their padding is random, or the server would compress a list to almost nothing."""

    def manifest(self, key: Key) -> dict[str, Any]:
        manifest = super().manifest(key)
        length = len(manifest["spec"]["padding"])
        return manifest | {
            "spec": {"padding": random.Random(str(key)).randbytes(length // 2).hex()}
        }
