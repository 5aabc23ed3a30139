"""Each module in this folder defines a `Scenario`, or one for each of its variants."""

import importlib
import pkgutil

from benchmarks.scenario import Scenario


def _defined_in(module: str) -> list[Scenario]:
    values = vars(importlib.import_module(f"{__name__}.{module}")).values()
    return [value for value in values if isinstance(value, Scenario)]


SCENARIOS = {
    module.name.replace("_", "-"): _defined_in(module.name)
    for module in pkgutil.iter_modules(__path__)
}
