"""Declares what a reconciler does through its client, so that RBAC can be generated."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from reconcilekit.model.builtin import builtin_scopes, plural_of_kind
from reconcilekit.model.checks import checked_namespaces
from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError

VERBS = (
    *("get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"),
    *("approve", "attest", "bind", "escalate", "impersonate", "sign", "use", "*"),
)
_WORD = r"[a-z]([-a-z0-9]*[a-z0-9])?"
_RESOURCE = re.compile(rf"((?P<group>\*|[a-z0-9][-a-z0-9.]*)/)?(?P<plural>\*|{_WORD})")
# Resources that no API serves. The authorizer is asked about them, and never in a namespace.
_RBAC_ONLY = {
    "users": "",
    "groups": "",
    "uids": "authentication.k8s.io",
    "userextras": "authentication.k8s.io",
    "signers": "certificates.k8s.io",
}


class Target(NamedTuple):
    """A resource, as RBAC names it: an API group and a plural."""

    group: str
    plural: str
    namespaced: bool | None
    """`None` if only a cluster could tell."""

    def __str__(self) -> str:
        return f"{self.group}/{self.plural}".lstrip("/")


def target_of(codec: Codec[Any]) -> Target:
    group = codec.api_version.rpartition("/")[0]
    if codec.plural:
        return Target(group, codec.plural, codec.namespaced)
    plural = plural_of_kind(codec.kind)
    return Target(group, plural, builtin_scopes(group).get(plural))


class Grant(NamedTuple):
    """What a `Permission` was given."""

    codec: Codec[Any] | None
    target: Target
    verbs: tuple[str, ...]
    names: tuple[str, ...]
    subresource: str | None
    namespace: str | None
    cluster_wide: bool
    in_fleet: bool | None


class Permission:
    """Something that a reconciler does beyond what it reconciles, owns and watches.

    `resource` is a type, or text such as `"secrets"` or `"apps/deployments"`. `names` limits it to
    those objects. It holds where the operator watches, unless `namespace` names another place or
    `cluster_wide` asks for all. Only `reconcilekit manifests` reads it: it enforces nothing.

    With a fleet, it holds where the reconciler's objects are. For what goes through
    `ctx.client_for`, `in_fleet` says whether it is needed in the members or at home.
    """

    def __init__(
        self,
        resource: type[Any] | str,
        /,
        *,
        verbs: Sequence[str],
        subresource: str | None = None,
        names: Sequence[str] | None = None,
        namespace: str | None = None,
        cluster_wide: bool = False,
        in_fleet: bool | None = None,
    ) -> None:
        codec = None if isinstance(resource, str) else codec_for(resource)
        self._target = target_of(codec) if codec else _parse(str(resource))
        self._grant = Grant(
            codec,
            self._target._replace(namespaced=False)
            if self._is_rbac_only and namespace is None
            else self._target,
            self._words("verbs", verbs),
            () if names is None else self._words("names", names),
            subresource,
            namespace,
            cluster_wide,
            in_fleet,
        )
        self._check()

    def __repr__(self) -> str:
        return f"Permission({self._target})"

    @property
    def _is_rbac_only(self) -> bool:
        return _RBAC_ONLY.get(self._target.plural) == self._target.group

    def _words(self, option: str, value: object) -> tuple[str, ...]:
        words = tuple(value) if isinstance(value, list | tuple) else ()
        if not words or not all(word and isinstance(word, str) for word in words):
            raise SetupError(
                f"{self!r}: {option}= takes a list of one or more strings, not {value!r:.60}."
            )
        return words

    def _check(self) -> None:
        for verb in self._grant.verbs:
            if verb not in VERBS:
                raise SetupError(
                    f"{self!r}: RBAC has no verb {verb!r}. Use {', '.join(VERBS[:8])}. "
                    "An apply takes create and patch."
                )
        subresource = self._grant.subresource
        # That of `userextras` is the key of an extra, such as "example.com/project".
        pattern = r"\S+" if self._is_rbac_only else _WORD
        if subresource is not None and not (
            isinstance(subresource, str) and re.fullmatch(pattern, subresource)
        ):
            raise SetupError(f"{self!r}: {subresource!r} is no subresource. One is 'status'.")
        if self._grant.namespace is None:
            return
        checked_namespaces([self._grant.namespace])
        if self._grant.cluster_wide or self._target.namespaced is False:
            raise SetupError(f"{self!r} holds for the whole cluster. Remove namespace=.")


def grant_of(permission: Permission) -> Grant:
    return permission._grant  # noqa: SLF001


def _parse(text: str) -> Target:
    if match := _RESOURCE.fullmatch(text):
        group, plural = match["group"] or "", match["plural"]
        scopes = builtin_scopes(group)
        if not group and (home := _RBAC_ONLY.get(plural)) is not None:
            if home:
                raise SetupError(f"Permission({text!r}) needs its group: '{home}/{plural}'.")
            return Target(group, plural, False)
        # All other groups have a dot. This catches "deployments" and "pods/log".
        if plural in scopes or "." in group or group == "*" or (scopes and plural == "*"):
            return Target(group, plural, scopes.get(plural))
    raise SetupError(
        f"Permission({text!r}) names no resource. Give a type, or a group and plural such as "
        "'apps/deployments', or 'pods' in the core group. A subresource goes in subresource=."
    )
