from kubernetes_asyncio import client as k8s

from reconcilekit.model import table
from reconcilekit.model.builtin import is_quantity
from reconcilekit.model.schema import model_schemas
from scripts.generate_model_table import (
    definitions_of,
    definitions_with_defaults,
    fields_of_type,
    free_form_kinds,
)
from scripts.generate_model_table import model_schemas as schemas_from


def pairs(fields):
    return {(model, name) for model, names in fields.items() for name in names}


def test_the_table_has_all_that_the_servers_openapi_says(control_plane):
    definitions = definitions_of(control_plane)
    for type_name, known in ("Quantity", table.QUANTITIES), ("IntOrString", table.INT_OR_STRINGS):
        assert set() < pairs(fields_of_type(definitions, type_name)) <= pairs(known)
    assert set() < set(free_form_kinds(definitions)) <= set(table.FREE_FORM_KINDS)


def test_a_field_is_a_quantity_by_its_model_and_wire_name():
    assert is_quantity(k8s.V1EmptyDirVolumeSource, "sizeLimit")
    assert is_quantity(k8s.V2MetricTarget, "value")
    assert not is_quantity(k8s.V1EnvVar, "value")


def test_each_model_that_the_server_constrains_is_in_the_table(control_plane):
    found = schemas_from(definitions_with_defaults(control_plane))
    # Older servers require a NetworkPolicy's podSelector. The table follows the newest.
    if found.get("V1NetworkPolicySpec") == {"required": ["podSelector"]}:
        del found["V1NetworkPolicySpec"]
    assert found.keys() <= model_schemas().keys()
    assert found["V1PodSpec"]["required"] == model_schemas()["V1PodSpec"]["required"]
