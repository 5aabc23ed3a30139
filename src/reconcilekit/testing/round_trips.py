"""Checks a Manager's conversions on objects that hypothesis makes from their classes."""

import json
from typing import Any

from reconcilekit.model.codec import Codec, codec_for
from reconcilekit.model.errors import SetupError
from reconcilekit.model.stash import losses, take_stash
from reconcilekit.model.structural import body_of
from reconcilekit.model.versions import (
    ConversionError,
    Versions,
    Wire,
    body_schema,
    problem_with,
    versions_by_kind,
)
from reconcilekit.runtime.manager import Manager, spec_of


def check_round_trips(manager: Manager, /, *, examples: int = 100) -> None:
    """Raises AssertionError, with a small object, if a conversion of the Manager's mishandles one.

    Objects of each version must convert to each other one, fit its class and come back the same.
    `up` and `down` must agree, and take partial objects. It needs hypothesis, and no cluster.
    """
    __tracebackhide__ = True
    if not (kinds := versions_by_kind(spec_of(manager).conversions)):
        raise SetupError("This Manager has nothing to check. Call manager.add_conversion(...).")
    for versions in kinds.values():
        for cls in versions.classes.values():
            _check_class(versions, cls, examples, partial=False)
            _check_class(versions, cls, examples, partial=True)


def _check_class(versions: Versions, cls: type, examples: int, *, partial: bool) -> None:
    try:
        import hypothesis
    except ImportError:
        raise SetupError("check_round_trips needs hypothesis: pip install hypothesis") from None
    from reconcilekit.testing.strategies import values_of

    codec: Codec[Any] = codec_for(cls)
    header = {"apiVersion": codec.api_version, "kind": codec.kind, "metadata": {"name": "example"}}

    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=True,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(values_of(body_schema(cls), partial=partial))
    def check(body: dict[str, Any]) -> None:
        wire = header | body
        # The class's own validators may refuse what its schema allows.
        hypothesis.assume(partial or problem_with(wire, cls) is None)
        for api_version in sorted(versions.classes.keys() - {codec.api_version}):
            if problem := _problem(versions, wire, api_version, partial=partial):
                sort = "partial object, as server-side apply sends them," if partial else "object"
                raise AssertionError(f"{problem}\nThe {sort} was:\n{json.dumps(wire, indent=2)}")

    check()


def _problem(versions: Versions, wire: Wire, api_version: str, *, partial: bool) -> str | None:
    target = versions.classes[api_version]
    try:
        there = versions.convert(wire, api_version)
        back = versions.convert(there, wire["apiVersion"])
        again = versions.convert(wire, api_version)
        path_of_drift = _drift(versions, wire, api_version)
    except ConversionError as error:
        return str(error)
    if there != again:
        return f"Two conversions to {target.__name__} differ. Use no clock, chance or state."
    if not partial and (problem := problem_with(there, target)):
        return f"The converted object does not fit {target.__name__}: {problem}"
    if path := _difference(wire, back, versions):
        return f"A round trip through {target.__name__} changes {path}."
    if not partial and path_of_drift:
        return (
            f"`up` and `down` disagree about {path_of_drift} of {target.__name__}: what one "
            "writes there, the other does not read back. An edit of it would be lost or changed."
        )
    take_stash(annotations := back["metadata"].get("annotations", {}), {})
    if annotations or back["metadata"].get("labels"):
        return f"A round trip through {target.__name__} leaves a label or an annotation behind."
    return None


def _drift(versions: Versions, wire: Wire, api_version: str) -> str | None:
    """The stash would hide any mistake in a round trip, so this one is made without it.

    The first conversion may lose what has no room. What it has carried over must then hold still.
    """
    once = versions.convert(wire, api_version, stash=False)
    back = versions.convert(once, wire["apiVersion"], stash=False)
    return _difference(once, versions.convert(back, api_version, stash=False), versions)


def _difference(one: Wire, other: Wire, versions: Versions) -> str | None:
    """The first path at which two objects of one version differ."""
    schema = body_schema(versions.classes[one["apiVersion"]])
    for loss in losses(body_of(one), body_of(other), schema):
        return "".join(f".{step}" if isinstance(step, str) else "[]" for step in loss.path)[1:]
    return None
