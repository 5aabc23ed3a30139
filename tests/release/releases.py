"""The released commits, and a way to run each one's library."""

import os
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

RELEASES = ["1af93ac"]
ROOT = Path(__file__).parents[2]


@attrs.frozen
class Release:
    """The files of a released commit."""

    folder: Path

    @classmethod
    def export(cls, commit, folder):
        command = ["git", "archive", commit, "src", "examples", "pyproject.toml"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"These tests need the released commit {commit} from the git history. Run them in "
                f"a full clone, or after `git fetch --unshallow`.\n{archive.stderr.decode()}",
                pytrace=False,
            )
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        release = cls(folder)
        imported = release.python("-c", "import reconcilekit; print(reconcilekit.__file__)")
        assert Path(imported).is_relative_to(release.library)
        return release

    @property
    def library(self):
        return self.folder / "src"

    def python(self, *args, cwd=None):
        """Runs Python with this release's library, and returns what it printed."""
        done = subprocess.run(
            [sys.executable, *args],
            cwd=cwd or self.folder,
            env=os.environ | {"PYTHONPATH": str(self.library)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def manifests(self, target, *flags, cwd=None):
        image = "--image=example.com/operator:1"
        return self.python("-m", "reconcilekit", "manifests", target, image, *flags, cwd=cwd)


def complaints_in(log):
    """The lines that tell of an error, or of a request that RBAC refused."""
    signs = ('"level": "error"', '"level": "critical"', "traceback", "forbidden")
    lines = log.read_text().splitlines()
    assert any('"level": "info"' in line for line in lines), "The log has another format."
    return [line for line in lines if any(sign in line.lower() for sign in signs)]
