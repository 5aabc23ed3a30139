import inspect
import re

import pytest

import reconcilekit as rk
from docs import generate_api
from reconcilekit import testing

PAGE = generate_api.PAGE.read_text(encoding="utf-8")
ENTRIES = dict(re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", PAGE, re.MULTILINE | re.DOTALL))
PUBLIC = {
    f"{prefix}.{name}": getattr(package, name)
    for prefix, package in [("rk", rk), ("testing", testing)]
    for name in package.__all__
}


def test_the_page_is_current():
    assert generate_api.render() == PAGE, "Run: python docs/generate_api.py"


def test_every_public_name_method_and_property_has_a_docstring():
    assert generate_api.undocumented() == []


def test_the_page_has_each_name_and_member_that_exists_at_run_time():
    """The generator reads the source, so it could miss what is defined in a new way."""
    assert ENTRIES.keys() == PUBLIC.keys()
    missing = [
        f"{name}.{member}"
        for name, cls in PUBLIC.items()
        if inspect.isclass(cls)
        for member in vars(cls)
        if not member.startswith("_") and not re.search(rf"\b{member}\b", ENTRIES[name])
    ]
    assert missing == []


@pytest.mark.parametrize("name", ["rk.Manager", "rk.Quota", "rk.Watch", "rk.set_condition"])
def test_a_signature_has_the_real_parameters_in_order(name):
    shown = re.findall(r"^    (\w+):", ENTRIES[name], re.MULTILINE)
    assert shown == list(inspect.signature(PUBLIC[name]).parameters)
