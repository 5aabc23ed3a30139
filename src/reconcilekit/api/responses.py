"""Reads what the API server answers: a successful body, an error's Status, and warnings."""

import http.client
import re
from collections.abc import Iterable
from typing import TypeVar

import attrs
import msgspec

from reconcilekit.api import errors
from reconcilekit.telemetry.logs import get_logger

T = TypeVar("T")

LEASES_PATH = "/apis/coordination.k8s.io/"

_BY_STATUS: dict[int, type[errors.ApiError]] = {
    409: errors.Conflict,
    410: errors.Gone,
    422: errors.Invalid,
}
_VERBS = {"GET": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_COLLECTION_VERBS = _VERBS | {"GET": "list", "DELETE": "deletecollection"}
_RESOURCE_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/[^/]+"
    r"(?:/namespaces/(?P<namespace>[^/]+)(?!/(?:status|finalize)$))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+)(?:/(?P<subresource>[^/]+))?)?"
)
_MISSING_PERMISSION = re.compile(r' cannot (\w+) resource "([^"]*)" in API group "([^"]*)"')
# A rejected patch is quoted back whole, merged with the stored object.
_QUOTED_VALUE = re.compile(r'(?<=Invalid value: )"(?:[^"\\]|\\.)*"|(?<=, got )&.*', re.DOTALL)
_WARNING = re.compile(r'299 \S+ "((?:[^"\\]|\\.)*)"')
# A text can name an object, so there is no end to them. The oldest are forgotten.
_MOST_REMEMBERED = 4096


def decode_reply(body: bytes, cls: type[T], server: str) -> T:
    """Decodes a successful body. Raises Unreachable for other text, such as a login page."""
    try:
        return msgspec.json.decode(body, type=cls)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise errors.Unreachable(
            f"The reply from {server} is not that of a Kubernetes API server. "
            "Check the server in the kubeconfig, and any gateway in between."
        ) from None


class _Cause(msgspec.Struct):
    """A `metav1.StatusCause`."""

    reason: str = ""
    field: str = ""


class _Details(msgspec.Struct, rename="camel"):
    """A `metav1.StatusDetails`."""

    name: str = ""
    causes: list[_Cause] | None = None
    retry_after_seconds: int | None = None


class _Status(msgspec.Struct):
    """A `metav1.Status`, the body of an error."""

    code: int = 500
    reason: str = ""
    message: str = ""
    details: _Details | None = None


@attrs.frozen
class Action:
    """A request in the words that RBAC uses for it."""

    verb: str
    path: str
    group: str = ""
    namespace: str = ""
    plural: str = ""
    name: str = ""
    subresource: str = ""

    @classmethod
    def of(cls, method: str, path: str) -> "Action":
        match = _RESOURCE_PATH.fullmatch(path)
        parts = match.groupdict("") if match else {}
        verbs = _COLLECTION_VERBS if match and not parts["name"] else _VERBS
        return cls(verbs.get(method, method.lower()), path, **parts)

    def __str__(self) -> str:
        if not self.plural:
            return f"{self.verb} {self.path}"
        resource = f"{self.plural}/{self.subresource}" if self.subresource else self.plural
        group = f"API group {self.group}" if self.group else "the core API group"
        scope = f"in namespace {self.namespace}" if self.namespace else "at cluster scope"
        return f"{self.verb} {resource} of {group} {scope}"


def error_for(
    body: bytes, *, method: str, path: str, status: int | None = None, retry_after: str = ""
) -> errors.ApiError:
    """Turns a failed response into an error that names the cause and the way out.

    `method` is "WATCH" for a watch, whose ERROR events have no HTTP `status`.
    """
    try:
        parsed = msgspec.json.decode(body, type=_Status)
        is_status = parsed.code == status
    except (msgspec.DecodeError, UnicodeDecodeError):
        # A gateway's page. It is not shown: some of them repeat the request's headers.
        parsed, is_status = _Status(), False
    parsed.code = status or parsed.code
    details = parsed.details or _Details()
    cls, message = _explain(parsed, Action.of(method, path), about_object=bool(details.name))
    wait = float(retry_after) if retry_after.isdecimal() else details.retry_after_seconds
    if status and not path.startswith(LEASES_PATH):
        # A handler answers with a Status. Priority and fairness comes before it, and writes text.
        if status == 429 and not is_status:
            cls = errors.Overloaded
        elif wait is not None and (status == 429 or status >= 500):
            cls = errors.Throttled
    return cls(
        message,
        status=parsed.code,
        reason=parsed.reason,
        retry_after=None if wait is None else float(wait),
        causes=tuple(cause.reason for cause in details.causes or () if cause.reason),
        fields=tuple(cause.field for cause in details.causes or () if cause.field),
    )


def _explain(
    status: _Status, action: Action, *, about_object: bool
) -> tuple[type[errors.ApiError], str]:
    phrase = http.client.responses.get(status.code, "")
    said = status.message.rstrip(".") or f"HTTP {status.code} {phrase}"
    if action.plural == "secrets":
        said = _QUOTED_VALUE.sub("(hidden)", said)
    message = f"Cannot {action}: {said.strip()}."
    if status.code == 401:
        return errors.Unauthorized, (
            f"{message} The server does not accept the credentials. "
            "Log in again, or check the user in your kubeconfig."
        )
    if status.code == 403:
        return errors.Forbidden, message + _permission_advice(status, action)
    if status.code == 404:
        if about_object or action.subresource or not action.plural:
            return errors.NotFound, message
        return errors.KindNotServed, (
            f"Cannot {action}: the cluster does not serve that resource. Install its CRD."
        )
    if status.code == 409 and status.reason == "AlreadyExists":
        return errors.AlreadyExists, message
    return _BY_STATUS.get(status.code, errors.ApiError), message


def _permission_advice(status: _Status, action: Action) -> str:
    # The server's words count: an apply that would create the object needs "create" too.
    if missing := _MISSING_PERMISSION.search(status.message):
        verb, resource, group = missing.groups()
        role = f"a Role in {action.namespace}" if action.namespace else "a ClusterRole"
        return (
            f' Bind this user to {role} with the rule {{apiGroups: ["{group}"], '
            f'resources: ["{resource}"], verbs: ["{verb}"]}}.'
        )
    # These two are the words of the OwnerReferencesPermissionEnforcement admission plugin.
    if "ownerRef on a resource you can't delete" in status.message:
        return (
            f" On this cluster, changing an object's owners takes `delete` on {action.plural}. "
            'Grant it, as with rk.Permission(..., verbs=["delete"]) in `permissions`.'
        )
    if "resource you can't set finalizers on" in status.message:
        return (
            " On this cluster, owning an object takes `update` on the owner's `finalizers` "
            "subresource. `reconcilekit manifests` grants it to a reconciler that has `owns`."
        )
    # A quota, a webhook or a terminating namespace gives its own reason, and no Role would help.
    return "" if status.message else " Check this user's permissions with: kubectl auth can-i"


class WarningLogger:
    """Logs each text once, as client-go's deduplicating warning handler does."""

    def __init__(self) -> None:
        self._seen: dict[str, None] = {}

    def handle(self, headers: Iterable[str], request: str) -> list[str]:
        """Returns the texts in these `Warning` headers."""
        quoted = (text for header in headers for text in _WARNING.findall(header))
        texts = [re.sub(r"\\(.)", r"\1", text) for text in quoted]
        for text in texts:
            if text not in self._seen:
                self._seen[text] = None
                get_logger().warning("the API server warns", warning=text, request=request)
            if len(self._seen) > _MOST_REMEMBERED:
                del self._seen[next(iter(self._seen))]
        return texts
