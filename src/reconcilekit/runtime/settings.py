"""Where a Manager runs, as set by code, variables or flags."""

import re
import socket
import urllib.parse
from collections.abc import Mapping
from typing import Any, Literal, get_args

import attrs

from reconcilekit.api.kubeconfig import Kubeconfig
from reconcilekit.coordination.sharding import check_lease_name
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.errors import SetupError
from reconcilekit.model.selector import Selector, SelectorLike
from reconcilekit.telemetry.logs import LEVELS

Mode = Literal["normal", "cluster", "namespace"]
MODES = get_args(Mode)
DebugAccess = Literal["loopback", "any"]
DEBUG_ACCESS = get_args(DebugAccess)
WEBHOOK_ADDRESS = ":9443"
_SERVICE = re.compile("/".join([r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"] * 2))
_LEASE_SECONDS = range(2, 3601)


@attrs.frozen(kw_only=True)
class Settings:
    """The options of one Manager that a flag or a variable can also set.

    `None` is not set. An empty value asks for the default, whatever weaker settings say.
    """

    mode: str | None = None
    namespaces: tuple[str, ...] | None = None
    namespace_selector: SelectorLike = None
    selector: SelectorLike = None
    leader_election: str | None = None
    shard_group: str | None = None
    identity: str | None = None
    lease_namespace: str | None = None
    lease_duration: int | None = None
    http: str | None = None
    debug_access: str | None = None
    kubeconfig: Kubeconfig | None = attrs.field(default=None, repr=False)
    context: str | None = None
    log_level: str | None = None
    webhook_address: str | None = None
    webhook_cert_dir: str | None = None
    webhook_service: str | None = None
    metrics_address: str | None = None
    metrics_cert_dir: str | None = None

    def __attrs_post_init__(self) -> None:
        checked_namespaces(self.named_namespaces or None)
        Selector.parse(self.selector)
        Selector.parse(self.namespace_selector)
        if self.mode and self.mode not in MODES:
            raise SetupError(f"{self.mode!r} is no mode. Use {', '.join(MODES)}.")
        if self.log_level and self.log_level not in LEVELS:
            raise SetupError(f"{self.log_level!r} is no log level. Use {', '.join(LEVELS)}.")
        if self.debug_access and self.debug_access not in DEBUG_ACCESS:
            raise SetupError(f"Debug access is loopback or any, not {self.debug_access!r}.")
        for address in filter(None, (self.http, self.metrics_address)):
            address_of(address)
        self._check_coordination()
        self._check_webhooks()

    @property
    def named_namespaces(self) -> list[str]:
        return [name for name in self.namespaces or () if name]

    @property
    def replica_name(self) -> str:
        return self.identity or socket.gethostname()

    def over(self, weaker: "Settings") -> "Settings":
        given = attrs.asdict(self, recurse=False, filter=lambda _, value: value is not None)
        if self.leader_election or self.shard_group:
            # Choosing one turns the other off.
            given = {"leader_election": "", "shard_group": "", **given}
        return attrs.evolve(weaker, **given)

    def _check_webhooks(self) -> None:
        if self.webhook_address:
            address_of(self.webhook_address)
        if self.webhook_service and not _SERVICE.fullmatch(self.webhook_service):
            raise SetupError(
                f"{self.webhook_service!r} names no Service. Give NAMESPACE/NAME, such as "
                "backups-system/backups-webhook."
            )

    def _check_coordination(self) -> None:
        if self.leader_election and self.shard_group:
            raise SetupError(
                "Leader election and sharding are both set. Choose one: with election one replica "
                "works, and with sharding all do."
            )
        if self.leader_election:
            check_lease_name("The election's Lease", self.leader_election)
        if self.shard_group:
            check_lease_name("The shard group", self.shard_group)
        checked_namespaces(self.lease_namespace or None)
        identity = self.identity or "default"
        if not (isinstance(identity, str) and identity.isprintable() and len(identity) <= 253):
            raise SetupError(f"{identity!r:.60} cannot be an identity. Use the pod's name.")
        duration = self.lease_duration
        if duration is not None and (type(duration) is not int or duration not in _LEASE_SECONDS):
            raise SetupError(
                f"A lease duration of {duration!r} cannot work. Use a whole number of seconds from "
                f"{_LEASE_SECONDS[0]} to {_LEASE_SECONDS[-1]}."
            )


def address_of(text: str) -> tuple[str | None, int]:
    """No host stands for all of this machine's addresses."""
    try:
        url = urllib.parse.urlsplit(f"//{text}")
        if url.port is not None and url.netloc == text:
            return url.hostname, url.port
    except ValueError:
        pass
    raise SetupError(f"{text!r} is no HOST:PORT. Use, for example, :8080 or 127.0.0.1:8080.")


def variable_of(setting: str) -> str:
    """Named after the flag, which for `namespaces` is singular."""
    return f"RECONCILEKIT_{'namespace' if setting == 'namespaces' else setting}".upper()


def from_environment(environ: Mapping[str, str]) -> Settings:
    """An empty variable counts as not set, as a template leaves it."""
    settings = Settings()
    for field in attrs.fields(Settings):
        variable = variable_of(field.name)
        if text := environ.get(variable, "").strip():
            try:
                settings = attrs.evolve(settings, **{field.name: _parse(field.name, text)})
            except SetupError as error:
                raise SetupError(f"{variable}: {error}") from None
    return settings


def _parse(name: str, text: str) -> Any:
    if name == "namespaces":
        return checked_namespaces(text.replace(",", " ").split())
    if name == "lease_duration" and text.isdecimal():
        return int(text)
    return text.lower() if name in ("log_level", "mode", "debug_access") else text
