"""The library of the released commit, taken from the git history."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.parameters import TrialFailed

COMMIT = "1af93ac"


@contextlib.contextmanager
def released_library() -> Iterator[Path]:
    """Gives the folder to put first on PYTHONPATH."""
    command = ["git", "archive", COMMIT, "src"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        raise TrialFailed(
            f"it needs commit {COMMIT} from the git history. Run it in a full clone, or after "
            f"`git fetch --unshallow`.\n{archive.stderr.decode()}"
        )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        yield Path(folder, "src")
