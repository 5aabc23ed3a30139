"""Starts a project from the files in `template`."""

import importlib.metadata
import importlib.resources
import json
import keyword
import re
import shlex
import string
import urllib.parse
import urllib.request
from pathlib import Path

import attrs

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
_WAY_OUT = "Give --library the path of a clone or wheel, or a URL such as git+https://HOST/REPO."


@attrs.frozen
class LibrarySource:
    """Where a new project gets this library from. Never PyPI: that name is somebody else's."""

    url: str
    """What follows the `@` of a requirement."""
    path: Path | None
    """The folder or file, if it is on this machine."""


def create_project(name: str, *, group: str, library: str | None) -> str:
    """Writes the folder `name`, and returns what to do next."""
    words = _names(name, group) | _library_words(_library_source(library))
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
        f"  reconcilekit dev {words['module']}.py --apply sample.yaml --reload --rbac"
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


def _library_words(library: LibrarySource) -> dict[str, str]:
    """The templates' words for the library. Docker needs a build context for a local one."""
    words = {"library": library.url, "library_stage": "", "copy_library": "", "build_flags": ""}
    if path := library.path:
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


def _library_source(given: str | None) -> LibrarySource:
    text = _as_installed() if given is None else given
    is_url = re.match(r"(git\+(https?|ssh|file)|https?|file)://", text)
    if not text or (not is_url and re.search(r"://|^\w+@.+:", text)):
        raise SetupError(f"pip cannot install from that --library. {_WAY_OUT}")
    url = text if is_url else Path(text).resolve().as_uri()
    try:
        parts = urllib.parse.urlsplit(url)
    except ValueError:
        raise SetupError(f"The library's URL is broken. {_WAY_OUT}") from None
    # Over HTTP, a user name alone is often a token.
    if parts.password or (parts.username and parts.scheme != "git+ssh"):
        raise SetupError(
            "The library's URL holds credentials, which would be written into the project. "
            "Give --library a URL without them, and use a git credential helper."
        )
    if not re.fullmatch(r"[-\w.~:/@%+#=&?]+", url, re.ASCII):
        raise SetupError("The library's URL has characters that need percent-encoding.")
    return LibrarySource(url, _local_path(parts) if parts.scheme.endswith("file") else None)


def _as_installed() -> str:
    record = importlib.metadata.distribution("reconcilekit").read_text("direct_url.json")
    if record is None:
        raise SetupError(f"This copy does not know where it was installed from. {_WAY_OUT}")
    source = json.loads(record)
    url = str(source["url"])
    if checkout := source.get("vcs_info"):
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    if folder := source.get("subdirectory"):
        url += f"#subdirectory={urllib.parse.quote(folder)}"
    return url


def _local_path(url: urllib.parse.SplitResult) -> Path:
    location = url.path.rsplit("@", 1)[0] if url.scheme == "git+file" else url.path
    path = Path(urllib.request.url2pathname(location))
    if not path.exists():
        raise SetupError(f"The library is not at {path}. {_WAY_OUT}")
    if re.search(r"""["'$\\*?\[]""", str(path)) or not str(path).isprintable():
        raise SetupError(f"A Dockerfile cannot name {path}. Move it to a plainer path. {_WAY_OUT}")
    return path
