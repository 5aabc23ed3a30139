"""Installs CRDs on the local control plane, and never one from a class over somebody else's."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import attrs

from reconcilekit.api.files import CrdFile
from reconcilekit.model.builtin import builtin_scopes
from reconcilekit.model.crd import by_crd_name, crds_for, storage_class
from reconcilekit.model.errors import SetupError
from reconcilekit.model.resource import require_definition
from reconcilekit.testing.errors import KubectlError

Crd = dict[str, Any]

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
# The annotation on each CRD that was installed from a class.
_MARK = "reconcilekit-from-class"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# The API server refuses a CRD in a protected group that has no such annotation.
_UNAPPROVED = {"api-approved.kubernetes.io": "unapproved, a stand-in on a local control plane"}
_TIMEOUT = 60
# They are about a command that the user did not run.
_KUBECTLS_WORDS = re.compile(r'error: error validating "STDIN": |; if you choose to ignore .*')


class Kind(NamedTuple):
    """What the installer must know of a class. Unlike the class, it can go to another process."""

    group: str
    version: str
    kind: str
    plural: str
    crd_name: str
    external: bool | None
    is_in_protected_group: bool

    @classmethod
    def of(cls, resource_class: type) -> Self:
        definition = require_definition(resource_class)
        return cls(*(getattr(definition, name) for name in cls._fields))


def _last_for_each_name(classes: Iterable[type]) -> list[Crd]:
    """A kind with a storage class gets all its versions."""
    kinds = by_crd_name(classes).values()
    return crds_for(cls for kind in kinds for cls in (kind if storage_class(kind) else kind[-1:]))


@attrs.define
class CrdInstaller:
    """Puts CRDs on one control plane. Its methods block until the kinds can be used."""

    _kubectl: Callable[..., str]
    _request: Callable[..., Any]
    _on_new_kinds: Callable[[], None]
    _lock: threading.RLock = attrs.Factory(threading.RLock)
    _generated: dict[str, Crd] = attrs.Factory(dict)
    """What was last generated from a class, by the CRD's name."""
    _revisions: dict[str, object] = attrs.Factory(dict)
    """The revision of each CRD that was last seen to be served."""
    _from_files: dict[str, tuple[Crd, object]] = attrs.Factory(dict)
    """What was last installed from a file, and the revision that it got."""

    def install_manifests(self, crds: Sequence[Crd]) -> None:
        """Installs CRDs that the user has given in full."""
        with self._lock:
            install_crds(self._kubectl, crds)
            self._note_revisions(crd["metadata"]["name"] for crd in crds)
            self._on_new_kinds()

    def install_files(self, files: Iterable[CrdFile]) -> None:
        """Installs the CRDs that are not there just as they were last installed from a file."""
        for file in files:
            due = {name: crd for name, crd in file.crds.items() if not self._is_current(name, crd)}
            try:
                if due:
                    self.install_manifests(list(due.values()))
            except KubectlError as error:
                refusal = _KUBECTLS_WORDS.sub("", " ".join(str(error).split()))
                raise SetupError(f"The API server refused {file.source}: {refusal}") from None
            self._from_files |= {name: (crd, self._revisions[name]) for name, crd in due.items()}

    def _is_current(self, name: str, crd: Crd) -> bool:
        return self._from_files.get(name) == (crd, _revision_of(self._get(name)))

    def install_classes(
        self,
        classes: Iterable[type],
        *,
        generate: Callable[[list[type]], list[Crd]] = _last_for_each_name,
    ) -> None:
        """Installs, updates or mends the CRDs of those classes whose kind nobody else provides."""
        kinds = {cls: Kind.of(cls) for cls in classes}
        with self._lock:
            own = self.own_kinds(kinds.values())
            crds = generate([cls for cls, kind in kinds.items() if kind in own])
            self.install_generated(list(kinds.values()), crds)

    def own_kinds(self, kinds: Iterable[Kind]) -> set[Kind]:
        """Those that nobody else provides."""
        return {kind for kind in kinds if self._is_own(kind, self._get(kind.crd_name))}

    def install_generated(
        self, kinds: Sequence[Kind], generated: Iterable[Crd], *, in_haste: bool = False
    ) -> set[str]:
        """Installs the CRDs of our own among `kinds`. Returns the names of new and altered ones.

        `in_haste` updates a kind that is served already with one request, and does not wait.
        """
        crds = {crd["metadata"]["name"]: crd for crd in generated}
        with self._lock:
            live = {kind.crd_name: self._get(kind.crd_name) for kind in kinds}
            # Every test asks for its CRDs, and kubectl takes a good part of a second.
            new = {name for name, crd in crds.items() if self._generated.get(name) != crd}
            changed = {
                name
                for name, crd in live.items()
                if (crd or name in crds) and _revision_of(crd) != self._revisions.get(name)
            }
            protected = {kind.crd_name for kind in kinds if kind.is_in_protected_group}
            due = {
                name: _marked(crds[name], is_protected=name in protected)
                for name in (new | changed) & crds.keys()
            }
            served = {name for name in due if _is_served_as(live[name], crds[name])}
            for name in served if in_haste else ():
                self._update(due.pop(name))
            if due:
                install_crds(self._kubectl, list(due.values()))
            if others := changed - crds.keys():
                wait_served(self._kubectl, others)
            self._note_revisions(new | changed)
            self._generated |= crds
            if others or new - served:
                self._on_new_kinds()
        return new

    def _update(self, crd: Crd) -> None:
        """As `install_crds` has kubectl do it."""
        query = "fieldManager=kubectl&force=true&fieldValidation=Strict"
        reply = self._request("PATCH", f"{_CRDS}/{crd['metadata']['name']}?{query}", crd)
        if reply["kind"] != crd["kind"]:
            raise KubectlError(reply["message"])

    def require_external(self, classes: Iterable[type]) -> None:
        """Raises `SetupError` for an external class whose kind is not served."""
        for definition in map(Kind.of, classes):
            if definition.external and not self._plurals_of(definition):
                raise SetupError(
                    f"{definition.kind} ({definition.group}/{definition.version}) is external, and "
                    "this control plane does not serve it. Install the CRD of the project that "
                    "defines it too: install(..., crds=[FILE])"
                )

    def _is_own(self, definition: Kind, live: Crd | None) -> bool:
        if definition.external or definition.plural in builtin_scopes(definition.group):
            return False
        if live:
            return _is_from_class(live)
        # Discovery lags behind a deletion, so it is not asked about a CRD that was ours.
        return definition.crd_name in self._generated or not self._is_provided(definition)

    def _is_provided(self, definition: Kind) -> bool:
        """Whether the kind is served without a CRD of this name, and not by another class's."""
        for plural in self._plurals_of(definition):
            crd = self._get(f"{plural}.{definition.group}")
            if (crd and not _is_from_class(crd)) or self._is_built_in(definition):
                return True
        return False

    def _is_built_in(self, definition: Kind) -> bool:
        """Whether the API server, or one aggregated into it, serves the group without CRDs."""
        name = f"{definition.version}.{definition.group}"
        service = self._request("GET", f"/apis/apiregistration.k8s.io/v1/apiservices/{name}")
        labels = service.get("metadata", {}).get("labels", {})
        is_for_crds = labels.get("kube-aggregator.kubernetes.io/automanaged") == "true"
        return service["kind"] == "APIService" and not is_for_crds

    def _plurals_of(self, definition: Kind) -> list[str]:
        root = f"/apis/{definition.group}" if definition.group else "/api"
        found = self._request("GET", f"{root}/{definition.version}")
        return [
            one["name"]
            for one in found.get("resources") or ()
            if one["kind"] == definition.kind and "/" not in one["name"]
        ]

    def _get(self, name: str) -> Crd | None:
        reply = self._request("GET", f"{_CRDS}/{name}")
        return reply if reply["kind"] == "CustomResourceDefinition" else None

    def _note_revisions(self, names: Iterable[str]) -> None:
        self._revisions |= {name: _revision_of(self._get(name)) for name in names}


def _marked(crd: Crd, *, is_protected: bool) -> Crd:
    annotations = {_MARK: "true"} | (_UNAPPROVED if is_protected else {})
    annotations |= crd["metadata"].get("annotations", {})
    return crd | {"metadata": crd["metadata"] | {"annotations": annotations}}


def _is_from_class(crd: Crd) -> bool:
    """Whether we installed it from a class. An edit keeps it ours, but another's apply does not.

    An apply may leave our mark in place, so this looks for it in what was applied.
    """
    annotations = crd["metadata"].get("annotations", {})
    if _MARK not in annotations or _MARK not in annotations.get(_LAST_APPLIED, _MARK):
        return False
    return all(
        f"f:{_MARK}" in entry["fieldsV1"].get("f:metadata", {}).get("f:annotations", {})
        for entry in crd["metadata"].get("managedFields", ())
        if entry["operation"] == "Apply" and "f:group" in entry["fieldsV1"].get("f:spec", {})
    )


def _is_served_as(live: Crd | None, crd: Crd) -> bool:
    """Whether the kind has these names and versions already, whatever its schema."""

    def outline(names: dict[str, Any], versions: list[dict[str, Any]]) -> object:
        served = [one["name"] for one in versions if one["served"]]
        return names.get("kind"), names.get("shortNames") or [], served

    if live is None:
        return False
    accepted, spec = live.get("status", {}).get("acceptedNames", {}), crd["spec"]
    return outline(accepted, live["spec"]["versions"]) == outline(spec["names"], spec["versions"])


def _revision_of(crd: Crd | None) -> object:
    """Changes when somebody edits or deletes the CRD."""
    return crd and (crd["metadata"]["uid"], crd["metadata"]["generation"])


def install_crds(kubectl: Callable[..., str], crds: Sequence[Crd]) -> None:
    manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": crds})
    kubectl("apply", "--server-side", "--force-conflicts", "--filename=-", input=manifests)
    wait_served(kubectl, {crd["metadata"]["name"] for crd in crds})


def wait_served(kubectl: Callable[..., str], names: set[str]) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while True:
        found = json.loads(kubectl("get", "crd", *names, "--output=json"))
        # api-resources also refreshes the list of kinds that kubectl has cached.
        if all(map(_is_established, found.get("items", [found]))) and names <= set(
            kubectl("api-resources", "--output=name").split()
        ):
            return
        if time.monotonic() > deadline:
            raise SetupError(
                f"The API server did not serve {', '.join(sorted(names))} within {_TIMEOUT} s. "
                "Check that each has a version with `served: true`."
            )
        time.sleep(0.05)


def _is_established(crd: Crd) -> bool:
    conditions = {each["type"]: each for each in crd.get("status", {}).get("conditions") or ()}
    if (names := conditions.get("NamesAccepted")) and names["status"] == "False":
        raise SetupError(
            f"The CRD {crd['metadata']['name']} clashes with another: {names['message']}. "
            "Give it another kind, plural or group."
        )
    return bool(conditions.get("Established", {}).get("status") == "True")
