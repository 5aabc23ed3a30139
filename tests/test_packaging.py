"""The library as it reaches its users: installed, and from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]

OPERATOR = """
from typing import TYPE_CHECKING, reveal_type

import attrs

import reconcilekit as rk


@attrs.define
class ParcelStatus:
    library: str = ""


@rk.resource(group="packaging.example.com", version="v1")
class Parcel(rk.Resource):
    status: ParcelStatus = attrs.Factory(ParcelStatus)


class ParcelReconciler(rk.Reconciler[Parcel]):
    async def reconcile(self, parcel: Parcel, ctx: rk.Context) -> rk.Result | None:
        parcel.status.library = rk.__file__
        if TYPE_CHECKING:
            reveal_type(super().reconcile)
            reveal_type(await ctx.client.get(Parcel, "name"))
            reveal_type(await ctx.client.create(Parcel(metadata=rk.ObjectMeta(name="name"))))
        return rk.Poll(after=60)


manager = rk.Manager()
manager.add(ParcelReconciler())
"""


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of what the build needs, so that uncommitted changes count."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    # Under a git hook, GIT_* variables would point these commands at the real repository.
    env = {"PATH": os.environ["PATH"]}
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for args in (["init"], ["add", "."], [*identity, "commit", "--message=Copy"]):
        run("git", *args, cwd=source, env=env)
    return f"git+{source.as_uri()}"


def install(package, folder):
    # Dependencies come from this environment, which saves a download of them all.
    site = folder / "site"
    options = ("--no-deps", "--no-compile", f"--target={site}")
    run(sys.executable, "-m", "pip", "install", *options, package, cwd=folder)
    return site


def new_project(site):
    """Its folder, and the URL that it takes the library from."""
    env = {**os.environ, "PYTHONPATH": str(site)}
    run(site / "bin" / "reconcilekit", "new", "cache-warmer", cwd=site.parent, env=env)
    folder = site.parent / "cache-warmer"
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["test"]
    (url,) = {each.partition(" @ ")[2] for each in requirements if "reconcilekit" in each}
    return folder, url


def test_a_new_user_starts_tests_tries_and_ships_a_project(source, control_plane, tmp_path):
    site = install(library := wheel(source), tmp_path)
    folder, url = new_project(site)
    assert url == library.as_uri()
    command, operator = site / "bin" / "reconcilekit", "cache_warmer_operator"
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(site)}}

    assert "1 passed" in run(sys.executable, "-m", "pytest", "-Werror", **options)
    dev = ("dev", f"{operator}.py", "--apply=sample.yaml", "--rbac", "--exit-when-settled")
    assert re.search(r"sample +True", run(command, *dev, **options))

    # As the image has it: built from only the files that are copied, and named as a module.
    dockerfile = (folder / "Dockerfile").read_text()
    context = tmp_path / "context"
    context.mkdir()
    for pattern in re.search(r"^COPY (.*) /project/$", dockerfile, re.MULTILINE)[1].split():
        for path in folder.glob(pattern):
            shutil.copy(path, context)
    with zipfile.ZipFile(wheel(context)) as built:
        built.extractall(site)
    module = json.loads(dockerfile.partition("ENTRYPOINT")[2])[-1]
    options["cwd"] = tmp_path
    manifests = run(
        command, "manifests", module, "--image=i", "--install-namespace=default", **options
    )
    assert [*yaml.safe_load_all(manifests)][-1]["metadata"]["name"] == "cache-warmer-operator"
    control_plane.kubectl("apply", "--dry-run=server", "-f-", input=manifests)
    run(command, "manifests", module, "--image=i", "--chart=chart", **options)
    assert "ReconcilekitWatchDown" in (tmp_path / "chart/templates/alerts.yaml").read_text()


def test_a_copy_from_git_runs_an_operator(source, control_plane, namespace, tmp_path):
    site = install(repository := git_url(source), tmp_path)
    assert re.fullmatch(re.escape(repository) + "@[0-9a-f]{40,}", new_project(site)[1])
    assert (site / "reconcilekit" / "py.typed").exists()
    (tmp_path / "parcels.py").write_text(OPERATOR)
    command = site / "bin" / "reconcilekit"
    env = {**os.environ, "PYTHONPATH": str(site), "KUBECONFIG": str(control_plane.kubeconfig)}

    def kubectl(*args, **options):
        return control_plane.kubectl("--namespace", namespace, *args, **options)

    kubectl("apply", "-f-", input=run(command, "crds", "parcels.py", cwd=tmp_path, env=env))
    kubectl("wait", "crd/parcels.packaging.example.com", "--for=condition=Established")
    with subprocess.Popen(
        [command, "run", "parcels.py", "--namespace", namespace], cwd=tmp_path, env=env
    ) as operator:
        try:
            parcel = "{apiVersion: packaging.example.com/v1, kind: Parcel, metadata: {name: p}}"
            kubectl("create", "-f-", input=f"---\n{parcel}")
            library = site / "reconcilekit" / "__init__.py"
            kubectl("wait", "parcel/p", f"--for=jsonpath={{.status.library}}={library}")
        finally:
            operator.terminate()
    assert operator.returncode == 0


def test_an_operator_passes_strict_mypy_and_sees_its_own_type(tmp_path):
    (tmp_path / "parcels.py").write_text(OPERATOR)
    mypy = (sys.executable, "-m", "mypy", "--strict", f"--cache-dir={ROOT / '.mypy_cache'}")
    output = run(*mypy, "parcels.py", cwd=tmp_path)
    reconcile, got, created = re.findall(r'Revealed type is "(.*)"', output)
    assert reconcile.startswith("def (parcels.Parcel,")
    assert got == created == "parcels.Parcel"


def test_importing_the_library_does_not_import_kubernetes_asyncio(tmp_path):
    modules = run(
        sys.executable, "-c", "import sys, reconcilekit; print(*sys.modules)", cwd=tmp_path
    )
    assert "kubernetes_asyncio" not in modules.split()
