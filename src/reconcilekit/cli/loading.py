"""Imports the user's operator, and finds its manager and resource classes."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn
from unittest import mock

from reconcilekit.model.conversion import Conversion
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Resource, definition_of
from reconcilekit.runtime.manager import Manager, spec_of

_PACKAGE = Path(__file__).parent.parent


def locate(target: str) -> Path | str:
    """The file or the name of the module that `target` means. Runs none of its code."""
    if Path(target).is_file():
        return Path(target).absolute()
    if target.endswith(".py") or not all(part.isidentifier() for part in target.split(".")):
        raise _not_found(target)
    return target


def load(target: str) -> ModuleType:
    location = locate(target)

    def refuse_to_run(_: Manager) -> NoReturn:
        raise SetupError(
            f"{target} calls manager.run() as soon as it is imported. "
            'Put that call under: if __name__ == "__main__":'
        )

    try:
        # Or else `crds` would start the operator, and `run` would ignore its flags.
        with mock.patch.object(Manager, "run", refuse_to_run):
            if isinstance(location, Path):
                return _import_file(location)
            sys.path.insert(0, str(Path.cwd()))
            return importlib.import_module(location)
    except SetupError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{location}.".startswith(f"{error.name}."):
            raise _not_found(target) from None
        raise SetupError(f"{target} could not be imported:\n{_users_frames(error)}") from None


def load_for_printing(target: str) -> ModuleType:
    """Keeps what the module prints out of the YAML."""
    with contextlib.redirect_stdout(sys.stderr):
        return load(target)


def manager_of(module: ModuleType, target: str) -> Manager:
    manager = getattr(module, "manager", None)
    if not isinstance(manager, Manager):
        raise SetupError(
            f"{target} has no rk.Manager named `manager`. At its top level, outside any "
            "function or __main__ block, write: manager = rk.Manager(); manager.add(...)"
        )
    return manager


def resource_classes_of(module: ModuleType) -> list[type[Resource]]:
    """Those that the module defines or imports, and those that its manager uses."""
    candidates = list(vars(module).values())
    if isinstance(manager := getattr(module, "manager", None), Manager):
        candidates += spec_of(manager).types()
    return list(dict.fromkeys(filter(definition_of, candidates)))


def conversions_of(module: ModuleType) -> list[Conversion]:
    manager = getattr(module, "manager", None)
    return spec_of(manager).conversions if isinstance(manager, Manager) else []


def reconciled_kinds_of(module: ModuleType) -> set[tuple[str, str]]:
    """The group and kind of each reconciler of the module's manager, if it has one."""
    manager = getattr(module, "manager", None)
    declarations = spec_of(manager).declarations if isinstance(manager, Manager) else []
    return {(one.codec.api_version.rpartition("/")[0], one.codec.kind) for one in declarations}


def _import_file(path: Path) -> ModuleType:
    # Under its own name, so that a neighbour importing it gets this copy. But operator.py must
    # not replace the standard library's.
    name = path.stem
    if name in sys.modules or name in sys.stdlib_module_names or not name.isidentifier():
        name = "_reconcilekit_operator"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    loader.exec_module(module)
    return module


def _not_found(target: str) -> SetupError:
    return SetupError(
        f"There is no file or module {target}. Give the path of the operator's Python file, "
        "or a module name such as my_package.operator."
    )


def _users_frames(error: Exception) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame
        for frame in report.stack
        if not Path(frame.filename).is_relative_to(_PACKAGE) and "importlib" not in frame.filename
    ]
    return "".join(report.format()).rstrip()
