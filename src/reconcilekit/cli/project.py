"""Starts a project from the files in `template`."""

import importlib.resources
import json
import keyword
import re
import shlex
import string
from pathlib import Path

from reconcilekit.cli.origin import Origin, origin_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import Resource, resource

_NAME = re.compile(r"(?=.{1,40}$)[a-z][a-z0-9]*(-[a-z0-9]+)*")
_PATHS = {
    "operator.py": "$module.py",
    "sample.yaml": "sample.yaml",
    "test.py": "tests/test_$module.py",
    "pyproject.toml": "pyproject.toml",
    "Dockerfile": "Dockerfile",
    "README.md": "README.md",
    "gitignore": ".gitignore",
}


def create_project(name: str, *, group: str, library: str | None) -> str:
    """Writes the folder `name`, and returns what to do next."""
    words = _names(name, group) | _library(origin_of(library))
    templates = importlib.resources.files("reconcilekit.cli") / "template"
    try:
        Path(name).mkdir()
        for template, path in _PATHS.items():
            text = (templates / f"{template}.txt").read_text(encoding="utf-8")
            file = Path(name, string.Template(path).substitute(words))
            file.parent.mkdir(exist_ok=True)
            file.write_text(string.Template(text).substitute(words), encoding="utf-8")
    except FileExistsError:
        raise SetupError(f"{name} already exists. Choose another name, or remove it.") from None
    except OSError as error:
        raise SetupError(f"Cannot write {error.filename}: {error.strerror}.") from None
    return (
        f"Created {name}. Next, in a virtual environment:\n"
        f"  cd {name}\n"
        '  pip install -e ".[test]"\n'
        "  pytest\n"
        f"  reconcilekit dev {words['module']}.py --apply sample.yaml"
    )


def _names(name: str, group: str) -> dict[str, str]:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{name!r} cannot name a project. Use up to 40 lower-case letters, digits and single "
            "hyphens, starting with a letter, such as cache-warmer."
        )
    stem = name.removesuffix("-operator")
    kind = stem.title().replace("-", "")
    if keyword.iskeyword(kind):
        raise SetupError(f"{kind} cannot name a Python class. Choose another name.")
    resource(group=group, version="v1", kind=kind)(type(kind, (Resource,), {}))  # Checks them.
    # The suffix keeps the module from hiding another, such as `queue` or `yaml`.
    project = f"{stem}-operator"
    return {"project": project, "module": project.replace("-", "_"), "kind": kind, "group": group}


def _library(origin: Origin) -> dict[str, str]:
    """An image build sees a library on this machine only as a build context of its own."""
    words = {"library": origin.url, "library_stage": "", "copy_library": "", "build_flags": ""}
    if path := origin.path:
        context, source = (path, ".") if path.is_dir() else (path.parent, path.name)
        arguments = json.dumps([source, str(path)], ensure_ascii=False)
        # Without the empty stage, a forgotten flag would pull somebody's image of that name.
        words["library_stage"] = (
            "# Replaced by the --build-context in README.md, which supplies reconcilekit.\n"
            "FROM scratch AS library\n\n"
        )
        words["copy_library"] = f"COPY --from=library {arguments}\n"
        words["build_flags"] = f" --build-context {shlex.quote(f'library={context}')}"
    return words
