"""The cluster that an App deploys to, seen with the App's own rights."""

import contextlib
import hashlib
import re
from collections.abc import Iterator

import attrs

import reconcilekit as rk

from ..problems import Problem, shorten
from ..render.manifests import Manifest
from ..resources import Item

UNREACHABLE = "ClusterUnreachable"
NOT_SERVED = "KindNotServed"

# The parts of a refusal that name permissions and fields, and never values.
HARMLESS = re.compile(
    r'cannot \w+ resource "[\w/]+" in API group "[\w.-]*"'
    r'|namespaces "[-a-z0-9]+" not found|field is immutable'
)
# The server can quote a whole pod template, between the field and what is wrong with it.
_LONG_VALUE = re.compile(r"(?<=Invalid value: )[\w.&]*\{.{200,}?\}(?=: )")
# The rest of a path is left out: where a line has lost its space or indentation, a value is a key.
_MISFIT = re.compile(r" \.(\w++)\S*: (field not declared in schema|expected \w+)")


@attrs.define(kw_only=True)
class Target:
    """Each call's failure is a Problem that is fit to show."""

    client: rk.Client
    owner: str
    """Who deploys, such as "App shop/web". No tenant can get another's by editing anything."""
    namespace: str = ""
    request_seconds: float = 30
    is_confidential: bool = False
    """Whether the manifests may hold what is in a Secret."""

    async def is_namespaced(self, item: Item) -> bool | None:
        """None if the kind is not served."""
        with self._explaining("look up", item), contextlib.suppress(rk.KindNotServed):
            return await self.client.is_namespaced(api_version=item.api_version, kind=item.kind)
        return None

    async def read(self, item: Item) -> Manifest | None:
        """None if it is missing, or if its kind is not served."""
        kind = rk.Untyped.of(item.api_version, item.kind)
        with self._explaining("read", item), contextlib.suppress(rk.NotFound):
            return await self.client.get(kind, item.name, namespace=item.namespace, live=True)
        return None

    @property
    def field_manager(self) -> str:
        return f"app-{hashlib.sha256(self.owner.encode()).hexdigest()[:20]}"

    async def apply(self, item: Item, manifest: Manifest, *, force: bool) -> Manifest | None:
        """None if, without `force`, another manager has set one of the fields differently."""
        with self._explaining("apply", item):
            try:
                return await self.client.apply(
                    manifest, field_manager=self.field_manager, force=force
                )
            except rk.Conflict:
                if force:
                    raise
                return None

    async def patch(self, item: Item, live: Manifest, patch: Manifest) -> None:
        """Fails if the object has changed since it was read."""
        lock = {"resourceVersion": live["metadata"]["resourceVersion"]}
        with self._explaining("apply", item):
            await self.client.patch(live, patch | {"metadata": patch.get("metadata", {}) | lock})

    async def delete(self, item: Item, live: Manifest) -> None:
        """Deletes the object that was read, and never a successor of the same name."""
        with self._explaining("delete", item), contextlib.suppress(rk.NotFound, rk.Conflict):
            await self.client.delete(live)

    @contextlib.contextmanager
    def _explaining(self, verb: str, item: Item) -> Iterator[None]:
        try:
            yield
        except rk.Unreachable as error:
            raise Problem(UNREACHABLE, error.message) from None
        except rk.DecodeError:
            raise Problem(UNREACHABLE, f"The cluster's reply about {item} is not valid.") from None
        except rk.ApiError as error:
            reasons = {rk.Forbidden: "Forbidden", rk.KindNotServed: NOT_SERVED}
            # A refused read has had no object to quote.
            may_quote_secrets = verb in ("apply", "delete") and (
                self.is_confidential or item.kind == "Secret"
            )
            # _LONG_VALUE takes quadratic time, and the tenant chooses how much is quoted.
            message = (
                _without_values(error)
                if may_quote_secrets
                else _LONG_VALUE.sub("{...}", shorten(error.message, 16384))
            )
            raise Problem(reasons.get(type(error), "DeployFailed"), f"{item}: {message}") from None


def _without_values(error: rk.ApiError) -> str:
    # What follows a [ can be a key that the manifest chose.
    fields = [field.partition("[")[0] for field in error.fields]
    misfits = [_misfit(*found) for found in _MISFIT.findall(error.message)]
    facts = ", ".join(dict.fromkeys([*fields, *misfits, *HARMLESS.findall(error.message)]))
    return (
        f"The server answered {error.status} ({facts or 'no details'}). The rest is withheld, as "
        "it may quote a Secret. To see it, use `kubectl apply --server-side --dry-run=server`."
    )


def _misfit(top: str, complaint: str) -> str:
    is_known = complaint.startswith("expected") or top in ("metadata", "spec")
    return f"in .{top}: {complaint}" if is_known else complaint
