"""tests/test_packaging.py runs a new project."""

import json
import shlex
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from reconcilekit.cli import main

URL = "git+https://example.com/reconcilekit.git@v1"


@pytest.fixture
def new(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(main, ["new", f"--library={URL}", *args])


@pytest.mark.parametrize(
    ("args", "told"),
    [
        (["../up"], "cannot name a project"),
        (["Cache_Warmer"], "lower-case"),
        (["a" * 41], "up to 40"),
        (["none"], "Python class"),
        (["shop", '--group=a"b'], "not a valid group"),
        (["shop", "--library=reconcilekit"], "is not at"),
        (["shop", "--library="], "cannot install"),
        (["shop", "--library=git@example.com:a/b.git"], "git+https://"),
        (["shop", "--library=git+https://me:hush@example.com/a"], "credentials"),
        (["shop", "--library=git+https://hush@example.com/a"], "credentials"),
        (["shop", '--library=https://example.com/a"b'], "percent-encoding"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(new, tmp_path, args, told):
    done = new(*args)
    assert done.exit_code == 1
    assert told in done.stderr
    assert "hush" not in done.output
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(new):
    assert new("shop").exit_code == 0
    (operator := Path("shop/shop_operator.py")).write_text("mine")
    assert "already exists" in new("shop").stderr
    assert operator.read_text() == "mine"


def test_a_library_at_a_url_needs_no_build_context(new):
    new("queue-operator", "--group=acme.example")
    files = {path.name: path.read_text() for path in Path().rglob("*") if path.is_file()}
    project = tomllib.loads(files["pyproject.toml"])["project"]
    assert f"reconcilekit @ {URL}" in project["dependencies"]
    assert "class Queue(" in files["queue_operator.py"]
    assert "acme.example/v1" in files["sample.yaml"]
    assert "library" not in files["Dockerfile"]
    assert "--build-context" not in files["README.md"]


def test_a_module_that_is_added_later_reaches_the_image(new):
    new("shop")
    Path("shop/kinds.py").touch()

    def modules(patterns):
        found = (path for one in patterns for path in Path("shop").glob(one.lstrip("/")))
        return {path.name for path in found if path.suffix == ".py"}

    lines = Path("shop/Dockerfile").read_text().splitlines()
    copied = next(one for one in lines if one.endswith(" /project/")).split()[1:-1]
    build = tomllib.loads(Path("shop/pyproject.toml").read_text())["tool"]["hatch"]["build"]
    packed = build["targets"]["wheel"]["include"]
    assert modules(copied) == modules(packed) == {"shop_operator.py", "kinds.py"}


@pytest.mark.parametrize("library", ["my clone", "my clone/reconcilekit-1-py3-none-any.whl"])
def test_a_library_on_this_machine_is_copied_to_where_the_project_looks(new, tmp_path, library):
    Path("my clone").mkdir()
    Path("my clone/reconcilekit-1-py3-none-any.whl").touch()
    new("shop", f"--library={library}")

    def line(file, start):
        lines = Path("shop", file).read_text().splitlines()
        return next(one for one in lines if one.startswith(start)).removeprefix(start)

    context = shlex.split(line("README.md", "docker build --build-context"))[0]
    source, target = json.loads(line("Dockerfile", "COPY --from=library"))
    assert Path(context.removeprefix("library="), source) == Path(target) == tmp_path / library
    assert Path(target).as_uri() in Path("shop/pyproject.toml").read_text()
