"""One member as its Secret or provider names it, once that has been checked."""

from collections.abc import Callable, Iterator, Mapping

import attrs

from reconcilekit.api.config import ClientConfig
from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.fleet.base import Fleet

_LONGEST_NAME = 253


@attrs.frozen(kw_only=True)
class Access:
    """How to reach a member, and what of it may be used."""

    config: ClientConfig
    namespaces: tuple[str, ...] | None = None
    has_cluster_scope: bool = True
    """False if cluster-scoped kinds are to be left alone."""

    def differs_only_in_credentials(self, other: "Access") -> bool:
        def place(access: Access) -> object:
            cluster = access.config.cluster
            route = cluster.server, cluster.proxy_url, cluster.tls_server_name
            return route, access.namespaces, access.has_cluster_scope

        return place(self) == place(other)

    def reaches_all_of(self, other: "Access") -> bool:
        """Whether what was written with `other` can still be found."""
        ours, theirs = self.namespaces, other.namespaces
        return (
            self.config.cluster.server == other.config.cluster.server
            and (ours is None or (theirs is not None and set(theirs) <= set(ours)))
            and (self.has_cluster_scope or not other.has_cluster_scope)
        )


@attrs.frozen(kw_only=True)
class Listing:
    """A member that is refused is still a member: its children are not let go."""

    name: str
    labels: Mapping[str, str]
    origin: str
    """Such as `Secret fleet/eu-1`, for messages."""
    access: Access | None = attrs.field(default=None, repr=False)
    refusal: str = ""
    """Why there is no `access`. It holds no credential."""


def listing_of(
    name: str, labels: Mapping[str, str], origin: str, read: Callable[[], Access]
) -> Listing:
    """Whatever `read` raises becomes the listing's refusal."""
    try:
        return Listing(name=name, labels=labels, origin=origin, access=read())
    except Exception as error:
        return Listing(name=name, labels=labels, origin=origin, refusal=refusal_for(origin, error))


def refusal_for(origin: str, error: Exception) -> str:
    """Only our own errors are known to hold no credential."""
    if isinstance(error, SetupError):
        return f"{origin}: {error}"
    return (
        f"{origin}: it cannot be loaded ({type(error).__name__}). Check its server and credentials."
    )


def is_name(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= _LONGEST_NAME and text.isprintable()


def checked_for_safety(config: ClientConfig, fleet: Fleet) -> ClientConfig:
    """Whoever can write a member's Secret must not gain the operator's files or its process."""
    for risk, option in _risks(config):
        if not getattr(fleet, option):
            raise SetupError(f"it {risk}. Remove that, or allow it with rk.Fleet({option}=True).")
    return config


def _risks(config: ClientConfig) -> Iterator[tuple[str, str]]:
    cluster, user = config.cluster, config.user
    if user.plugin:
        yield "runs a command for its credentials", "allow_exec"
    files = {
        "certificate-authority": cluster.certificate_authority,
        "client-certificate": user.client_certificate,
        "client-key": user.client_key,
        "tokenFile": user.token_file,
    }
    for field in filter(files.get, files):
        yield f"reads its {field} from a file", "allow_files"
    if cluster.insecure_skip_tls_verify:
        yield "skips TLS verification", "allow_insecure"
    if not cluster.server.lower().startswith("https:"):
        yield "names a server without TLS", "allow_insecure"
