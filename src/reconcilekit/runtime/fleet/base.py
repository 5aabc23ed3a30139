"""What a user says about a fleet: where its members are named, and how far they are trusted."""

import inspect
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Protocol

import attrs

from reconcilekit.api.client import Client
from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.model.checks import checked, checked_namespaces, positive
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector, SelectorLike

MULTICLUSTER_RUNTIME = "sigs.k8s.io/multicluster-runtime-kubeconfig"
"""The label of a member's Secret in the plainest format, which the test kit writes too."""


@attrs.frozen(kw_only=True)
class ClusterConfig:
    """One member of a fleet, as a `ClusterProvider` names it.

    `kubeconfig` is a path, or a parsed kubeconfig, which is trusted no more than a Secret.
    With `namespaces`, only those are used.
    """

    name: str
    kubeconfig: Kubeconfig = attrs.field(repr=False)
    context: str | None = None
    labels: Mapping[str, str] = attrs.Factory(dict)
    namespaces: Sequence[str] | None = None


class ClusterProvider(Protocol):
    """Your own source of a fleet's members. Any object with this method is one."""

    def clusters(self, home: Client, /) -> AsyncIterator[Iterable[ClusterConfig]]:
        """An async generator that yields all the members: at once, and again after each change.

        If it raises, the members stay as they are, and it is called again. If it ends, they stay.
        """


@attrs.frozen(kw_only=True)
class Fleet:
    """The clusters that a Manager serves beside its home. They come and go while it runs.

    They are named by the Secrets in `namespace` at home, as Argo CD, Cluster API and
    multicluster-runtime write them, or else by a `provider`. `selector` limits them by label.
    A member that takes over `timeout` seconds to answer a small request counts as down.

    A member is refused if its kubeconfig runs a command, names a file or skips TLS verification,
    unless `allow_exec`, `allow_files` or `allow_insecure` is set.
    """

    namespace: str | None = None
    provider: ClusterProvider | None = None
    selector: SelectorLike = None
    timeout: float = checked(positive, 3.0)
    allow_exec: bool = False
    allow_files: bool = False
    allow_insecure: bool = False

    def __attrs_post_init__(self) -> None:
        if (self.namespace is None) == (self.provider is None):
            raise SetupError(
                "A Fleet needs either namespace=, where its members' Secrets are, or provider=."
            )
        if self.namespace is not None:
            checked_namespaces([self.namespace])
        elif isinstance(self.provider, type) or not inspect.isasyncgenfunction(
            getattr(self.provider, "clusters", None)
        ):
            raise SetupError(
                "Fleet(provider=) must be an object with a method `async def clusters(self, home)` "
                "that yields lists of rk.ClusterConfig."
            )
        Selector.parse(self.selector)
