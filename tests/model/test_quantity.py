import re
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes_asyncio import client as k8s

import reconcilekit as rk
from reconcilekit.model.builtin import builtin_kind, is_model, is_quantity, model_fields
from reconcilekit.model.quantity import is_quantity_at, is_same_quantity


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("0.5", "500m", True),
        ("1024Mi", "1Gi", True),
        (2, "2", True),
        ("1e3", "1k", True),
        ("1E", "1000P", True),
        ("1G", "1Gi", False),
        ("-1", "1", False),
        ("lots", "lots", False),
        ("1e999999999", "1", False),
    ],
)
def test_spellings_of_one_amount(one, other, is_same):
    assert is_same_quantity(one, other) is is_same


def fields_below(model, path=()):
    """The path of each field that is no model, and whether it is a quantity."""
    for field in model_fields(model):
        at, hint = (*path, field.name), field.hint
        while arguments := typing.get_args(hint):
            is_map = typing.get_origin(hint) is dict
            at, hint = (*at, "key") if is_map else at, arguments[is_map]
        if is_model(hint):
            yield from fields_below(hint, at)
        else:
            yield at, is_quantity(model, field.name)


CLASSES = [getattr(k8s, name) for name in dir(k8s) if re.match(r"V\d", name)]


def test_the_names_that_stand_for_a_quantity_always_are_one():
    kinds = {one: builtin_kind(one) for one in CLASSES}
    groups = ("", "apps", "autoscaling", "batch")
    models = [
        one for one, kind in kinds.items() if kind and kind.api_version.rpartition("/")[0] in groups
    ]
    fields = [field for model in models for field in fields_below(model) if field[0][0] != "status"]
    assert [path for path, is_one in fields if is_quantity_at(path) and not is_one] == []
    assert all(is_quantity_at(path) for path, is_one in fields_below(k8s.V1Deployment) if is_one)


SPELLINGS = st.builds(
    "{}{}".format,
    st.integers(-(10**6), 10**6) | st.decimals(-1000, 1000, places=3),
    st.sampled_from(["", "m", "k", "M", "G", "Ki", "Mi", "Gi", "e3"]),
)


@given(SPELLINGS, SPELLINGS)
def test_quantities_add_exactly_and_keep_their_order(one, other):
    first, second = rk.Quantity(one), rk.Quantity(other)
    total = first + other
    assert str(first) == one
    assert total - second == first
    assert hash(total - second) == hash(first)
    assert rk.Quantity(str(total)) == total == second + first
    assert (total > first) == (second > 0)
    assert first * 2 == first + first


@pytest.mark.parametrize(
    ("quantity", "text"),
    [
        (rk.Quantity("1.5Gi") + "512Mi", "2Gi"),
        (rk.Quantity("1Gi") - "1Mi", "1023Mi"),
        (rk.Quantity(0.1) + 0.2, "300m"),
        (2 - rk.Quantity("500m"), "1500m"),
        (sum([rk.Quantity("1Gi")] * 2), "2Gi"),
        (rk.Quantity("1Gi") * 0.5, "512Mi"),
        (rk.Quantity(1) / 3, "333333334n"),
        (rk.Quantity("1k") - 1000, "0"),
    ],
)
def test_a_result_has_the_largest_suffix_that_fits(quantity, text):
    assert str(quantity) == text


def test_a_quantity_converts_and_refuses_what_is_none():
    assert (int(rk.Quantity("1500m")), float(rk.Quantity("1500m"))) == (2, 1.5)
    assert rk.Quantity("1Ki") == 1024
    for bad in ("lots", "", "1GB", float("nan"), "1e999999"):
        with pytest.raises(ValueError, match="is not a quantity"):
            rk.Quantity(bad)
    with pytest.raises(TypeError, match="text or a number"):
        rk.Quantity(True)


def test_two_quantities_have_a_ratio_and_no_product():
    assert rk.Quantity("1Gi") / rk.Quantity("256Mi") == 4
    assert rk.Quantity(1) / rk.Quantity("400m") == 2.5
    with pytest.raises(TypeError, match="scaled by a number"):
        rk.Quantity(2) * rk.Quantity("500m")
