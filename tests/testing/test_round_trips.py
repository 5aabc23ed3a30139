"""`check_round_trips` passes sound converters, and finds each usual mistake."""

import itertools

import pytest

import reconcilekit as rk
from reconcilekit.testing import check_round_trips
from tests.support.versions import down, new_manager, unchanged, up

COUNTER = itertools.count()


def needs_a_whole_object(wire):
    wire["spec"]["size"]
    up(wire)


def makes_text(wire):
    up(wire)
    wire.get("spec", {})["replicas"] = "two"


def counts(wire):
    up(wire)
    wire.get("spec", {})["notes"] = str(next(COUNTER))


def leaves_a_label(wire):
    up(wire)
    wire["metadata"]["labels"] = {"converted": "yes"}


def fails_on_an_empty_list(wire):
    wire.get("spec", {}).get("zones", ["a"])[0]
    down(wire)


def forgets_the_zone(wire):
    wire.get("spec", {}).pop("zones", None)
    down(wire)


def uses_another_unit(wire):
    down(wire)
    if "size" in wire.get("spec", {}):
        wire["spec"]["size"] //= 2


def test_sound_converters_pass():
    check_round_trips(new_manager(), examples=25)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"up": needs_a_whole_object}, "(?s)raised KeyError.*partial object"),
        ({"up": unchanged}, "does not fit Volume: spec.capacity"),
        ({"up": makes_text}, "does not fit Volume: spec.replicas"),
        ({"up": counts}, "Two conversions to Volume differ"),
        ({"up": leaves_a_label}, "leaves a label"),
        ({"down": fails_on_an_empty_list}, r'(?s)raised IndexError.*"zones": \[\]'),
        ({"down": forgets_the_zone}, "disagree about spec.zones of Volume"),
        ({"down": uses_another_unit}, "disagree about spec.capacity of Volume"),
    ],
)
def test_a_mistake_is_found(functions, message):
    with pytest.raises(AssertionError, match=message):
        check_round_trips(new_manager(**functions), examples=25)


def test_a_manager_without_conversions_does_not_pass():
    with pytest.raises(rk.SetupError, match="nothing to check"):
        check_round_trips(rk.Manager())
