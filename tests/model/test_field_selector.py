import pytest
from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from reconcilekit.model.field_selector import FieldSelector


@given(st.dictionaries(st.sampled_from(["a", "b.c"]), st.text("\\,=! x\n")))
def test_any_value_stays_text(fields):
    selector = FieldSelector.parse(fields)
    assert FieldSelector.parse(str(selector)) == selector
    assert selector.matches({"a": fields.get("a"), "b": {"c": fields.get("b.c")}})


@pytest.mark.parametrize(
    "given", ["a", "=b", "a=b=c", "a=\\x", "a in (b)", "a=b,,", {"a,b": "c"}, {"a": 1}, ["a=b"]]
)
def test_a_bad_one_is_refused(given):
    with pytest.raises(rk.SetupError, match="field selector"):
        FieldSelector.parse(given)
