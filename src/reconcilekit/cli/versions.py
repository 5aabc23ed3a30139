"""Warns of a version that is in a CRD, but that nothing converts."""

from collections.abc import Iterable, Sequence

import click

from reconcilekit.model.conversion import Conversion
from reconcilekit.model.crd import by_crd_name, schema_of, storage_class
from reconcilekit.model.structural import pruned_path


def warn_of_unconverted_versions(
    classes: Iterable[type], conversions: Sequence[Conversion]
) -> None:
    converted = {cls for one in conversions for cls in (one.spoke, one.hub)}
    for kind in by_crd_name(classes).values():
        if len(kind) == 1 or (stored := storage_class(kind)) is None:
            continue
        for cls in (one for one in kind if one not in converted):
            if converted.intersection(kind):
                harm = "requests that involve it will fail"
            elif path := _unshared_path(cls, stored):
                harm = f"the API server will lose {path[1:]}"
            else:
                continue
            click.echo(
                f"Warning: nothing converts {cls.__name__}, so {harm}. "
                "Call manager.add_conversion for it.",
                err=True,
            )


def _unshared_path(one: type, other: type) -> str | None:
    ours, theirs = schema_of(one), schema_of(other)
    return pruned_path(ours, theirs) or pruned_path(theirs, ours)
