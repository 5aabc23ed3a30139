"""Builds a kustomize folder.

kustomize has no switch against fetching, so each kustomization is checked first. It is given our
reading of those files, so that it cannot find in one what we did not.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import reconcilekit as rk

from ..fetch.files import Files, clean_path, follow
from ..problems import Problem
from ..programs import scratch_folder
from ..settings import Settings
from .tools import cause_in, run_tool, write_files
from .unsupported import KUSTOMIZATIONS, refuse_sops_text, refuse_ytt
from .yamltext import YamlReader

_BASES = "resources", "bases", "components"
_PLUGINS = "generators", "transformers", "validators"
# Anywhere else, a URL might be fetched.
_TEXT = "literals", "commonAnnotations", "annotations", "metadata", "patch", "sourceValue"
_URL = re.compile(r"\s*https?:", re.IGNORECASE)
_REMOTE_BASE = re.compile(r"[^/]*[:@]|github\.com/", re.IGNORECASE)


async def build(
    files: Files, path: str, ctx: rk.Context, settings: Settings, *, is_confidential: bool
) -> bytes:
    root, checker = clean_path(path), _Checker(files, settings)
    await ctx.run_blocking(checker.check_folder, root)
    async with scratch_folder() as folder:
        await ctx.run_blocking(write_files, folder / "files", files | checker.checked)
        ended = await run_tool(
            *("kustomize", "build", f"./files/{root}"),
            folder=folder,
            variables={},
            output_bytes=settings.yaml_bytes,
            settings=settings,
        )
    if ended.succeeded:
        return ended.output
    withheld = "its message is withheld, because this App reads a Secret. Run `kustomize build`."
    cause = withheld if is_confidential else cause_in(ended.errors)
    raise Problem("TemplateFailed", f"kustomize failed: {cause}")


class _Checker:
    def __init__(self, files: Files, settings: Settings) -> None:
        self.checked: Files = {}
        self._files = files
        self._scanned: set[tuple[str, bool]] = set()
        self._reader = YamlReader(settings)

    def check_folder(self, root: str) -> None:
        folders = [root]
        for folder in folders:
            paths = [
                path for name in KUSTOMIZATIONS if (path := follow(folder, name)) in self._files
            ]
            if not paths:
                raise Problem(
                    "TemplateFailed",
                    f"{folder or '.'!r} is not a fetched file, nor a folder with a kustomization."
                    "yaml. Check kustomize.path, and fetch a subPath that holds the bases too.",
                )
            for path in (path for path in paths if path not in self.checked):
                for document in self._read(path):
                    folders += self._check_kustomization(document, folder, path)

    def _check_kustomization(self, document: dict[str, Any], folder: str, path: str) -> list[str]:
        """Returns the folders that it builds on."""
        bases = []
        for field, text in _strings(document):
            if field in _BASES and follow(folder, text) not in self._files:
                if _REMOTE_BASE.match(text):
                    raise _refused(path, "a remote base")
                bases.append(follow(folder, text))
            elif field in _PLUGINS:
                self._check_plugins(text, folder, path)
        if any(field.casefold().startswith("helm") for field in document):
            raise _refused(path, "helmCharts")
        self._check_files(document, folder, path)
        return bases

    def _check_plugins(self, entry: str, folder: str, path: str) -> None:
        """An entry holds configurations, or names a file of them.

        kustomize tries the first reading and then the second, so only one may be possible.
        """
        if "\n" in entry:
            configs = self._reader.documents(entry.encode(), path)
            # We cannot pass this on as we read it, so it must leave no room for another reading.
            if re.search(r"https?:|[\\&!]|/\.\.", entry, re.IGNORECASE):
                raise _refused(path, "an inline plugin with a URL, '..', escape or anchor")
        elif ":" not in entry and follow(folder, entry) in self._files:
            configs = self._read(follow(folder, entry))
        else:
            raise _refused(path, "a plugin that is not in a fetched file")
        for config in configs:
            match config:
                case {"apiVersion": "builtin", "kind": str(kind)} if not re.search(
                    "Helm|List", kind
                ):
                    self._check_files(config, folder, path)
                case _:
                    raise _refused(path, "a plugin")

    def _check_files(self, document: dict[str, Any], folder: str, path: str) -> None:
        for field, text in _strings(document):
            name = text.rpartition("=")[2] if field.endswith("files") else text
            if _URL.match(text) or (field.endswith("files") and _URL.match(text.partition("=")[2])):
                raise _refused(path, "a remote file")
            used = posixpath.normpath(posixpath.join(folder, name))
            is_yaml = not field.endswith(("files", "envs"))
            # Once, however often it is named: no timeout can stop this thread.
            if (data := self._files.get(used)) and (used, is_yaml) not in self._scanned:
                self._scanned.add((used, is_yaml))
                refuse_sops_text(data, used)
                if is_yaml:
                    refuse_ytt(data, used, self._reader.settings)

    def _read(self, path: str) -> list[dict[str, Any]]:
        refuse_ytt(self._files[path], path, self._reader.settings)
        documents = self._reader.documents(self._files[path], path)
        if not all(isinstance(document, dict) for document in documents):
            raise Problem("TemplateFailed", f"{path} must have lines such as `name: value`.")
        self.checked[path] = "\n---\n".join(
            json.dumps(one, ensure_ascii=False) for one in documents
        ).encode()
        return documents


def _strings(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    """Each with the path of its field, in lower case: kustomize reads `Resources` too."""
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for one in value:
            yield from _strings(one, field)
    elif isinstance(value, dict):
        for key, one in value.items():
            if key not in _TEXT:
                yield from _strings(one, f"{field}.{key.casefold()}".removeprefix("."))


def _refused(path: str, what: str) -> Problem:
    return Problem(
        "TemplateFailed",
        f"{path} uses {what}, which is not allowed. Add what it needs as a source in `fetch`.",
    )
