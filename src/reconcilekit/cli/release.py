"""Names one installation of an operator, and heads its manifests."""

import re
from typing import Any

import attrs

from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.errors import SetupError

Manifest = dict[str, Any]

# A StatefulSet puts its name and a hash in one label value.
_NAME = re.compile(r"[a-z]([-a-z0-9]{0,50}[a-z0-9])?")


@attrs.frozen(kw_only=True)
class Release:
    name: str
    namespace: str
    image: str

    def __attrs_post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise SetupError(
                f"{self.name!r} cannot name a Deployment. Give --name up to 52 lower-case "
                "letters, digits and hyphens, starting with a letter."
            )
        checked_namespaces([self.namespace])
        if not re.fullmatch(r"[A-Za-z0-9\[][-\w.:/@\]]*", self.image, re.ASCII):
            raise SetupError(
                f"{self.image!r} is no image. Give --image one such as example.com/operator:1.0."
            )

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": self.name}

    def manifest(
        self, api_version: str, kind: str, *, name: str | None = None, namespace: str | None = None
    ) -> Manifest:
        """Named as the release and in its namespace, by default. `""` is no namespace."""
        namespace = self.namespace if namespace is None else namespace
        place = {"namespace": namespace} if namespace else {}
        metadata = {"name": name or self.name, **place, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
