"""What a user subclasses to review writes, and what its methods are given."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from reconcilekit.api.client import Client
from reconcilekit.model.selector import SelectorLike
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.telemetry.logs import Logger

if TYPE_CHECKING:
    from reconcilekit.runtime.webhooks.review import Review

T = TypeVar("T")


class Denied(Exception):
    """Refuses a write. Whoever made it is shown `message`, and `field`, such as `"spec.size"`."""

    field: str | None = None
    """The path of the field that is at fault, if one is."""

    def __init__(self, message: str, /, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Admission(Generic[T]):
    """One write that is under review. Do not keep it past the call."""

    def __init__(self, review: "Review") -> None:
        self._review = review

    @property
    def operation(self) -> str:
        """`"CREATE"`, `"UPDATE"` or `"DELETE"`. A patch or an apply is one of the first two."""
        return self._review.request.operation

    @functools.cached_property
    def old(self) -> T | None:
        """The object as it is stored, or `None` for a create."""
        old: T | None = self._review.old()
        return old

    @property
    def user(self) -> str:
        """The name of whoever writes."""
        return self._review.request.user_info.username

    @property
    def groups(self) -> Sequence[str]:
        """That user's groups."""
        return self._review.request.user_info.groups

    @property
    def user_extra(self) -> Mapping[str, Sequence[str]]:
        """What else the authenticator says of that user."""
        return self._review.request.user_info.extra

    @property
    def dry_run(self) -> bool:
        """Whether nothing will be stored. Writes through `client` are then dry runs too."""
        return self._review.request.dry_run

    @functools.cached_property
    def client(self) -> Client:
        """Reads from the cache where it can. All but `list` default to the object's namespace."""
        return self._review.client()

    @functools.cached_property
    def log(self) -> Logger:
        """A structlog logger with webhook, key and operation bound."""
        return self._review.log

    def warn(self, message: str, /) -> None:
        """Shows a warning to whoever writes, whether or not the write is allowed."""
        self._review.warnings.append(str(message))

    def deny(self, message: str, /, *, field: str | None = None) -> None:
        """As raising `Denied`, but the method goes on, so that it can name every fault at once."""
        self._review.denials.append((field, str(message)))


class Webhook(Generic[T]):
    """Reviews writes to one type before they are stored, with `mutate`, `validate` or both."""

    name: str = ""
    """Names it in paths, logs and denials. By default the kind, lower-case."""
    operations: Sequence[Literal["CREATE", "UPDATE", "DELETE"]] = ("CREATE", "UPDATE")
    """What it reviews. A delete goes only to `validate`, which is given the stored object."""
    selector: SelectorLike = None
    """Limits it to objects that have these labels, before the write or after."""
    namespace_selector: SelectorLike = None
    """Limits it to namespaces with these labels."""
    failure_policy: Literal["Fail", "Ignore"] = "Fail"
    """What becomes of a write if the operator is down, or a method raises or takes too long."""
    timeout: int = 10
    """How many seconds the API server waits, from 1 to 30. A method gets a little less."""
    side_effects: bool = False
    """Whether it changes anything else. It must then look at `request.dry_run`."""
    caches: Sequence[type[Any]] = ()
    """Types to keep in the cache for `request.client`, beside those that reconcilers watch."""
    permissions: Sequence[Permission] = ()
    """What else it does through `request.client`, for the RBAC of `reconcilekit manifests`."""

    async def mutate(self, obj: T, request: Admission[T], /) -> None:
        """Edits `obj` in place. It also sees its own results, so it must be idempotent."""

    async def validate(self, obj: T, request: Admission[T], /) -> None:
        """Raises `Denied` to refuse the write. It runs after all mutators and the kind's schema."""
