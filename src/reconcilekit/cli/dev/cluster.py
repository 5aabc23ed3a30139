"""One local control plane, and what `dev` puts on it: CRDs, RBAC and samples."""

import functools
import itertools
import json
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml

from reconcilekit.api.files import CrdFile
from reconcilekit.cli.dev import access
from reconcilekit.cli.rbac import Need
from reconcilekit.cli.samples import Sample
from reconcilekit.model.errors import SetupError
from reconcilekit.testing import ControlPlane, KubectlError
from reconcilekit.testing.control_plane import servers_of
from reconcilekit.testing.crds import Crd, Kind

_CRD = "CustomResourceDefinition"
_PREREQUISITES = (_CRD, "Namespace")
_GRANT_SECONDS = 30


@attrs.frozen(kw_only=True)
class Plan:
    """What one version of the operator's code needs of a cluster. It holds none of that code."""

    kinds: list[Kind]
    crds: list[Crd]
    namespaces: list[str]
    """Those that the operator is limited to."""
    needs: set[Need]
    """Empty without --rbac."""
    configurations: set[str] = attrs.Factory(set)
    """The kinds of webhook configuration that it has."""
    converted: set[str] = attrs.Factory(set)
    """The names of the CRDs whose versions it converts."""


class LocalCluster:
    """A running control plane. It remembers what it was given, and sends only what differs."""

    def __init__(self, plane: ControlPlane, *, rbac: bool, is_member: bool = False) -> None:
        self._account = access.IN_MEMBER if is_member else access.AT_HOME
        self._user = access.user_of(self._account)
        self.plane = plane
        self.crds = servers_of(plane).crds
        self.operators_kubeconfig = (
            plane.kubeconfig_for(self._user, groups=access.GROUPS) if rbac else plane.kubeconfig
        )
        self._namespaces: list[str] = []
        self._created: set[str] = set()
        self._needs: set[Need] = set()
        self._configurations: set[str] = set()
        self._converted: set[str] = set()
        self._sample_crds: list[Sample] = []
        self._samples: list[Sample] = []

    def install_files(self, files: Iterable[CrdFile], samples: Sequence[Sample]) -> None:
        """Installs the CRDs that the user has given in full."""
        self.crds.install_files(files)
        crds = [sample for sample in samples if sample.kind == _CRD]
        _file_by_file(_not_in(self._sample_crds, crds), self.crds.install_manifests)
        self._sample_crds = crds

    def install(self, plan: Plan, target: str) -> set[str]:
        """Returns the names of the CRDs that are new or altered."""
        self._unwire_what_is_not_in(plan)
        try:
            altered = self.crds.install_generated(plan.kinds, plan.crds, in_haste=True)
        except KubectlError as error:
            is_for_good = "field is immutable" in str(error) or "storedVersions" in str(error)
            way_out = "\nThat change needs an empty control plane. Start `dev` again."
            raise SetupError(
                f"The API server refused a CRD of {target}: {error}{way_out if is_for_good else ''}"
            ) from None
        if plan.namespaces != self._namespaces:
            _create_namespaces(self.plane, plan.namespaces)
            for kubeconfig in {self.plane.kubeconfig, self.operators_kubeconfig}:
                _set_namespace(self.plane, kubeconfig, next(iter(plan.namespaces), "default"))
            self._namespaces = plan.namespaces
        if plan.needs != self._needs:
            self._grant(plan.needs)
        return altered

    def apply(self, samples: Sequence[Sample]) -> None:
        """Leaves out those that are as last time, so that a reload undoes no edit by kubectl."""
        apply_samples(self.plane, _not_in(self._samples, samples), namespaces=())
        self._samples = list(samples)

    def apply_manifests(self, manifests: list[dict[str, Any]]) -> None:
        if manifests:
            _apply(self.plane, manifests)

    def create_namespaces(self, names: Iterable[str]) -> None:
        new = set(names) - self._created
        _create_namespaces(self.plane, new)
        self._created |= new

    def _unwire_what_is_not_in(self, plan: Plan) -> None:
        """The operator wires the webhooks that it has, but knows nothing of those that it had."""
        for kind in self._configurations - plan.configurations:
            from reconcilekit.testing.loopback import LASTING

            self.plane.kubectl("delete", kind, LASTING, "--ignore-not-found", "--wait=false")
        unconverted = json.dumps({"spec": {"conversion": {"strategy": "None", "webhook": None}}})
        for name in self._converted - plan.converted:
            if self.plane.kubectl("get", "crd", name, "--ignore-not-found"):
                self.plane.kubectl("patch", "crd", name, "--type=merge", f"--patch={unconverted}")
        self._configurations, self._converted = plan.configurations, plan.converted

    def _grant(self, needs: set[Need]) -> None:
        """Replaces the operator's roles, and waits until the authorizer has heard of them."""
        before, after = _places(self._needs), _places(needs)
        _create_namespaces(self.plane, filter(None, after - before))
        if stale := access.roles_in(self._account, before - after, self._needs):
            self.plane.kubectl("delete", "--ignore-not-found", "-f-", input=_as_stream(stale))
        try:
            _apply(self.plane, access.manifests_for(self._account, needs))
        except KubectlError as error:
            raise SetupError(f"The API server refused the operator's RBAC: {error}") from None
        deadline, request = time.monotonic() + _GRANT_SECONDS, servers_of(self.plane).request
        for need in needs - self._needs:
            while not access.is_granted(request, self._user, need):
                if time.monotonic() > deadline:
                    raise SetupError(f"The API server did not grant {need.verb} {need.resource}.")
                time.sleep(0.02)
        self._needs = needs


def _places(needs: Iterable[Need]) -> set[str]:
    return {need.namespace for need in needs}


def _not_in(earlier: Sequence[Sample], samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample not in earlier]


def apply_samples(
    plane: ControlPlane, samples: Sequence[Sample], *, namespaces: Sequence[str]
) -> None:
    """Applies all but the CRDs. Those that name no namespace go to the first of `namespaces`."""
    if namespaces:
        _set_namespace(plane, plane.kubeconfig, namespaces[0])
    needed = {*namespaces, *(sample.namespace for sample in samples if sample.namespace)}
    _create_namespaces(plane, needed - {each.name for each in samples if each.kind == "Namespace"})
    objects = [sample for sample in samples if sample.kind != _CRD]
    objects.sort(key=lambda sample: sample.kind != "Namespace")
    _file_by_file(objects, functools.partial(_apply, plane))


def namespaces_of(samples: Sequence[Sample]) -> set[str]:
    """Those that the samples are, or are in."""
    names = (sample.name if sample.kind == "Namespace" else sample.namespace for sample in samples)
    return set(filter(None, names))


def describe_samples(plane: ControlPlane, samples: Sequence[Sample]) -> str:
    """kubectl's table of the samples, then the status of each that has one."""
    shown = [sample.manifest for sample in samples if sample.kind not in _PREREQUISITES]
    if not shown:
        return ""
    get = ("get", "--filename=-", "--ignore-not-found")
    text = plane.kubectl(*get, input=_as_stream(shown))
    found = json.loads(plane.kubectl(*get, "--output=json", input=_as_stream(shown)) or "{}")
    for obj in found.get("items", [found]):
        if status := obj.get("status"):
            key = "/".join(filter(None, map(obj["metadata"].get, ("namespace", "name"))))
            details = textwrap.indent(yaml.safe_dump(status, allow_unicode=True), "  ")
            text += f"\nStatus of {obj['kind']} {key}:\n{details}"
    return text


def _file_by_file(samples: Iterable[Sample], apply: Callable[[list[Any]], None]) -> None:
    """Applies each file's objects together, so that a refusal can name the file."""
    for source, group in itertools.groupby(samples, key=lambda sample: sample.source):
        try:
            apply([sample.manifest for sample in group])
        except KubectlError as error:
            refusal = str(error).replace('"STDIN"', f'"{source}"')
            raise SetupError(
                f"The API server refused {source}. Correct the file or the class.\n{refusal}"
            ) from None


def _set_namespace(plane: ControlPlane, kubeconfig: Path, name: str) -> None:
    place = f"--kubeconfig={kubeconfig}"
    plane.kubectl("config", "set-context", place, "--current", f"--namespace={name}")


def _create_namespaces(plane: ControlPlane, names: Iterable[str]) -> None:
    for name in names:
        manifest = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}
        try:
            _apply(plane, [manifest])
        except KubectlError as error:
            raise SetupError(f"Cannot create the namespace {name!r}. Rename it.\n{error}") from None


def _apply(plane: ControlPlane, manifests: list[dict[str, Any]]) -> None:
    plane.kubectl("apply", "--filename=-", input=_as_stream(manifests))


def _as_stream(manifests: list[dict[str, Any]]) -> str:
    # Not a List: kubectl validates those itself, against schemas that lag behind a new CRD.
    return "\n".join(map(json.dumps, manifests))
