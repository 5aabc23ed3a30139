"""The ways in which an informer can keep less than all that its labels select."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import msgspec

from reconcilekit.cache.store import Entry, compact_json
from reconcilekit.model.errors import SetupError, as_exception, text_of
from reconcilekit.model.field_selector import FieldSelector
from reconcilekit.model.nesting import within_depth
from reconcilekit.telemetry.logs import get_logger

Transform: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def checked_transform(name: str, transform: Transform | None) -> Transform | None:
    if transform is not None and (
        not callable(transform) or inspect.iscoroutinefunction(transform)
    ):
        raise SetupError(
            f"{name} must be a plain (not async) function that takes an object's JSON as a dict, "
            f"and returns the dict to keep, not {transform!r}."
        )
    return transform


@attrs.frozen(kw_only=True)
class Narrowing:
    """Only users with equal ones share an informer."""

    fields: FieldSelector = attrs.Factory(FieldSelector)
    children_of: tuple[str, str] | None = None
    """A group and kind. If given, only the objects that such an object controls are stored."""
    transform: Transform | None = None

    @property
    def leaves_objects_out(self) -> bool:
        return bool(self.fields or self.children_of)

    def keeps(self, entry: Entry) -> bool:
        """Whether to store an object that the server has selected."""
        if self.children_of is None:
            return True
        return entry.owner is not None and (entry.owner.group, entry.owner.kind) == self.children_of

    def apply_transform(self, entry: Entry) -> None:
        """An object for which the transform fails stays as it came."""
        if self.transform is None or not self.keeps(entry):
            return
        document = msgspec.json.decode(entry.body)
        # The cache itself goes by these.
        head = {"apiVersion": document["apiVersion"], "kind": document["kind"]}
        metadata = {**document["metadata"], "annotations": None}
        fixed = msgspec.json.encode(metadata)
        try:
            kept: object = self.transform(document)
            if not isinstance(kept, dict):
                raise TypeError(f"It must return a dict, not {type(kept).__name__}.")
            metadata = msgspec.json.decode(fixed)
            del metadata["annotations"]
            if annotations := (kept.get("metadata") or {}).get("annotations"):
                metadata["annotations"] = msgspec.convert(annotations, dict[str, str])
            entry.body = within_depth(compact_json({**kept, **head, "metadata": metadata}))
        except BaseException as error:
            get_logger(kind=head["kind"]).error(
                "a transform failed; keeping the object as it came",
                key=str(entry.key),
                error=text_of(as_exception(error)),
                exc_info=True,
            )
