"""Saves a run's JSON."""

import datetime
import json
import os
import platform
from collections.abc import Mapping
from pathlib import Path

import click

output_option = click.option(
    "--output",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    default=Path(__file__).parents[1] / "results",
    show_default="benchmarks/results",
    help="The folder for the results.",
)


def describe_machine() -> dict[str, object]:
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "load_at_start": os.getloadavg()[0],
    }


def save(
    record: Mapping[str, object], folder: Path, *, began: datetime.datetime, name: str
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{began:%Y%m%dT%H%M%SZ}-{name}.json"
    dated = {"began": began.isoformat(timespec="seconds"), **record}
    # A run that is cut off here keeps what it saved before.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(dated, indent=2) + "\n")
    return draft.replace(path)
