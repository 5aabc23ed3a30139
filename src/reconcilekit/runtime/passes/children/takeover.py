"""Hands the fields that earlier managers own to our own, as client-go's csaupgrade does."""

from collections.abc import Set
from typing import Any

from reconcilekit.api.discovery import ApiResource
from reconcilekit.cache.store import Entry
from reconcilekit.model.fieldset import names_owner

Document = dict[str, Any]


def managers_to_take(child: Entry, manager: str, earlier: Set[str]) -> set[str]:
    """The managers whose entries must become part of `manager`'s before it applies."""
    ours = child.applied_by(manager)
    # Every kubebuilder operator is called `manager`. One that writes after our first apply is
    # somebody else, unless it also set the owner reference.
    return {
        one.manager
        for one in child.managed
        if one is not ours and one.manager in earlier and (ours is None or names_owner(one.fields))
    }


def has_string_data(kind: ApiResource, child: Entry, manager: str) -> bool:
    """Whether `manager` applied a Secret's keys in a way that leaves them without an owner."""
    ours = child.applied_by(manager) if (kind.api_version, kind.kind) == ("v1", "Secret") else None
    return ours is not None and b'"f:stringData"' in ours.fields


def taken_over(child: Document, manager: str, earlier: Set[str]) -> list[Document]:
    """The child's new `managedFields`. The next apply then removes what it does not send."""
    entries: list[Document] = child["metadata"].get("managedFields") or []
    own = [one for one in entries if not one.get("subresource")]
    ours = [one for one in own if (one.get("manager"), one["operation"]) == (manager, "Apply")]
    theirs = [one for one in own if one.get("manager") in earlier and one not in ours]
    if not (ours or theirs):
        return entries
    # An entry has the paths of one API version. Those of another cannot be merged with them.
    base = (theirs or ours)[0]
    merged = [one for one in ours + theirs if one["apiVersion"] == base["apiVersion"]]
    fields: Document = {}
    for one in merged:
        _add(fields, one.get("fieldsV1") or {})
    fields.pop("f:status", None)  # An apply never sends it, and so would remove it.
    if (child["apiVersion"], child["kind"]) == ("v1", "Secret"):
        # The server stores these keys in `data`, where an apply leaves them without an owner.
        _add(fields, {"f:data": keys} if (keys := fields.pop("f:stringData", None)) else {})
    rest = [one for one in entries if one not in merged and one not in ours]
    return [*rest, {**base, "manager": manager, "operation": "Apply", "fieldsV1": fields}]


def _add(fields: Document, more: Document) -> None:
    for name, inner in more.items():
        # A name with nothing under it is owned itself. Beside others, that is spelt ".".
        if name in fields and bool(fields[name]) != bool(inner):
            fields[name]["."] = {}
        _add(fields.setdefault(name, {}), inner)
