"""What running helm and running kustomize have in common."""

import re
from collections.abc import Mapping
from pathlib import Path

import anyio

from ..fetch.files import Files
from ..problems import Problem, over_limit
from ..programs import Ended, run_program
from ..settings import Settings


def write_files(folder: Path, files: Files) -> None:
    for name, data in files.items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        except OSError as error:
            raise Problem("TemplateFailed", f"Cannot write {name!r}: {error.strerror}.") from None


async def run_tool(
    name: str,
    *arguments: str,
    folder: Path,
    variables: Mapping[str, str],
    output_bytes: int,
    settings: Settings,
) -> Ended:
    with anyio.move_on_after(settings.helm_seconds):
        ended = await run_program(
            name,
            *arguments,
            folder=folder,
            # With no PATH, it can start neither git nor a plugin.
            variables={"PATH": "", "GOMAXPROCS": "1", **variables},
            memory_bytes=settings.program_memory_bytes,
            file_bytes=output_bytes,
        )
        if len(ended.output) > output_bytes:
            raise over_limit(f"The size of {name}'s output in bytes", output_bytes)
        if re.search(r"^fatal error: .*memory", ended.errors, re.MULTILINE):
            raise over_limit(f"The memory of {name} in bytes", settings.program_memory_bytes)
        # The folder's name is new at each run, and a message must stay the same.
        return ended._replace(errors=ended.errors.replace(f"{folder}/", ""))
    raise Problem("TimedOut", f"{name} took over {settings.helm_seconds:g} s. Give it less to do.")


def cause_in(errors: str) -> str:
    """Without the warnings before it, or the stack of a crash after it."""
    start = re.search(r"^Error: ", errors, re.MULTILINE)
    cause = errors[start.end() if start else 0 :]
    return re.split(r"Use --debug|\n\ngoroutine ", cause)[0].strip()
