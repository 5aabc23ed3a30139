"""Every module in this folder defines one `SCENARIO`."""

import importlib
import pkgutil

from benchmarks.scenario import Scenario

_FOUND: list[Scenario] = [
    importlib.import_module(f"{__name__}.{module.name}").SCENARIO
    for module in pkgutil.iter_modules(__path__)
]
SCENARIOS = {scenario.name: scenario for scenario in _FOUND}
