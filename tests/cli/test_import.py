"""`reconcilekit import`, from files and from a cluster."""

import ast
import inspect
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import attrs
import pytest
import yaml
from anyio.to_thread import run_sync as in_thread

import reconcilekit as rk
from reconcilekit.model.fields import wire_name
from reconcilekit.model.selector import Selector
from tests.support.schemas import CONDITION, FREE, TEXT, crd_of, imported, record, run_import

SPEC = record(secretName=TEXT, isCA={"type": "boolean", "default": False})
THING = crd_of(record(spec=SPEC | {"required": ["secretName", "isCA"]}))
OTHER = crd_of(record(), kind="Other", plural="others")
CONFIG_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}}


@pytest.fixture
def module_of(tmp_path):
    return lambda *crds: imported(tmp_path / "kinds.py", "-", stdin=list(crds))


def test_only_a_field_that_cannot_be_absent_is_required(module_of):
    kinds = module_of(THING)
    assert inspect.get_annotations(kinds.ThingSpec) == {"secret_name": str, "is_ca": bool | None}
    assert rk.to_dict(kinds.ThingSpec(secret_name="a")) == {"secretName": "a"}
    assert rk.to_dict(kinds.ThingSpec(secret_name="a", is_ca=True))["isCA"] is True
    with pytest.raises(rk.DecodeError, match=r"spec\.secretName is required"):
        rk.from_dict(kinds.Thing, {"spec": {}})


def test_each_served_version_has_an_external_class(module_of):
    crd = crd_of(record(spec=SPEC), versions=("v2", "v1beta1", "v1alpha1"))
    crd["spec"]["versions"][2]["served"] = False
    crd["spec"]["versions"].reverse()
    kinds = module_of(crd, crd_of(record(), group="other.io"))
    found = {
        name: (rk.to_dict(cls())["apiVersion"], cls.__resource__.kind, cls.__resource__.external)
        for name, cls in vars(kinds).items()
        if hasattr(cls, "__resource__")
    }
    assert found == {
        "Thing": ("example.com/v2", "Thing", True),
        "ThingV1Beta1": ("example.com/v1beta1", "Thing", True),
        "OtherThing": ("other.io/v1", "Thing", True),
    }


def test_like_shapes_share_a_class(module_of):
    tls = record(ca=TEXT, cert=TEXT, key=TEXT)
    spec = record(
        clientTLS=tls | {"description": "Out."},
        serverTLS=tls | {"description": "In."},
        policies={"type": "array", "items": record(rule=TEXT)},
        conditions={"type": "array", "items": CONDITION},
    )
    kinds = module_of(crd_of(record(spec=spec)))
    assert inspect.get_annotations(kinds.ThingSpec) == {
        "client_tls": kinds.TLS | None,
        "server_tls": kinds.TLS | None,
        "policies": list[kinds.Policy] | None,
        "conditions": list[rk.Condition] | None,
    }


def test_a_shared_class_is_not_named_after_one_of_its_uses_or_parts(module_of):
    names, wrapper = record(a=TEXT, b=TEXT, c=TEXT), record(check=record(ca=TEXT))
    spec = record(excluded=names, permitted=names, old=wrapper, new=wrapper)
    kinds = module_of(crd_of(record(spec=spec)))
    assert inspect.get_annotations(kinds.ThingSpec)["permitted"] == kinds.ExcludedOrPermitted | None
    assert inspect.get_annotations(kinds.NewOrOld) == {"check": kinds.Check | None}


def test_the_order_of_keys_in_a_file_changes_nothing():
    same = record(z=TEXT, y=TEXT, x=TEXT)
    crd = crd_of(record(spec=record(one=same, two=same, six=same)))
    in_order = run_import("-", stdin=json.dumps(crd, sort_keys=True)).stdout
    assert run_import("-", stdin=crd).stdout == in_order != ""


def test_an_imported_label_selector_selects(module_of):
    labels = {"type": "object", "additionalProperties": TEXT}
    term = record(key=TEXT, operator=TEXT, values={"type": "array", "items": TEXT})
    spec = record(
        pods=record(matchLabels=labels, matchExpressions={"type": "array", "items": term}),
        simple=record(matchLabels=labels),
        wider=record(matchLabels=labels, matchNames={"type": "array", "items": TEXT}),
        open=record(matchLabels=labels) | {FREE: True},
    )
    web, terms = {"matchLabels": {"app": "web"}}, [{"key": "old", "operator": "DoesNotExist"}]
    wire = {"pods": web | {"matchExpressions": terms}, "simple": web, "wider": web}
    cls = module_of(crd_of(record(spec=spec))).ThingSpec
    spec = rk.from_dict(cls, wire | {"open": web | {"matchNames": ["a"]}})
    assert rk.as_selector(spec.pods) == str(Selector.parse(spec.pods)) == "app=web,!old"
    assert rk.as_selector(spec.simple) == "app=web"
    for has_more in spec.wider, spec.open:
        with pytest.raises(rk.SetupError, match="selector"):
            rk.as_selector(has_more)


def test_awkward_names_get_attributes(module_of):
    names = ["from", "str", "is_ca", "isCa", "podIPs", "3d", "x-y", "self", "café"]
    kinds = module_of(crd_of(record(spec=record(**dict.fromkeys(names, TEXT)))))
    by_wire_name = {wire_name(one): one.name for one in attrs.fields(kinds.ThingSpec)}
    assert [by_wire_name[name] for name in names] == [
        "from_",
        "str_",
        "is_ca_2",
        "is_ca",
        "pod_ips",
        "field_3_d",
        "x_y",
        "self_",
        "cafe",
    ]


@pytest.mark.parametrize(
    "text", ['"""; raise SystemExit #', "C:\\new\\N{x} ends in \\", "\x1b[2J\x00 \u202e.", '"a"']
)
def test_a_description_stays_text(text):
    source = run_import("-", stdin=crd_of(record() | {"description": text})).stdout
    assert ast.get_docstring(ast.parse(source).body[-1]).strip() == text
    assert source.replace("\n", "").isprintable()


def test_null_is_told_from_absent(module_of):
    nullable = TEXT | {"nullable": True}
    spec = record(given=nullable, optional=nullable) | {"required": ["given"], FREE: True}
    kinds = module_of(crd_of(record(spec=spec)))
    assert rk.to_dict(kinds.ThingSpec(given=None)) == {"given": None}

    spec = rk.from_dict(kinds.ThingSpec, {"given": "a", "optional": None, "more": 1})
    assert spec.extra_fields == {"optional": None, "more": 1}
    spec.optional = "b"
    assert rk.to_dict(spec) == {"given": "a", "optional": "b", "more": 1}


def test_a_time_keeps_its_spelling_until_it_is_changed(module_of):
    kinds = module_of(crd_of(record(at={"type": "string", "format": "date-time"})))
    thing = rk.from_dict(kinds.Thing, {"at": "2030-01-02T03:00:00+02:00"})
    assert thing.at == datetime(2030, 1, 2, 1, tzinfo=UTC)
    assert rk.to_dict(thing)["at"] == "2030-01-02T03:00:00+02:00"
    thing.at += timedelta(hours=1)
    assert rk.to_dict(thing)["at"] == "2030-01-02T02:00:00Z"


def test_crds_are_found_in_any_form(tmp_path):
    expected = run_import(
        "-", stdin=yaml.safe_dump_all([OTHER, CONFIG_MAP, THING], sort_keys=False)
    ).stdout
    assert "class Other(" in expected
    assert "class Thing(" in expected
    as_list = {"apiVersion": "v1", "kind": "List", "items": [OTHER, THING]}
    assert run_import("-", stdin=as_list).stdout == expected

    (tmp_path / "a.json").write_text(json.dumps(OTHER, indent="\t"))
    (tmp_path / "b.yaml").write_text(yaml.safe_dump(THING), encoding="utf-16")
    (tmp_path / "kustomization.yaml").write_text("resources: [a.json]")
    expected = run_import(tmp_path / "a.json", tmp_path / "b.yaml").stdout
    assert run_import(tmp_path, tmp_path / "a.json").stdout == expected != ""


GOOD = yaml.safe_dump(THING)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "is empty"),
        ("just words", "holds no CRD"),
        (json.dumps(CONFIG_MAP), "holds no CRD"),
        ("a: [", "line 2: broken YAML"),
        ("&a [*a]", "nested too deeply"),
        (GOOD + yaml.safe_dump(OTHER), "--- may be missing"),
        (GOOD.replace("k8s.io/v1", "k8s.io/v1beta1"), "apiextensions.k8s.io/v1, the only"),
        (GOOD.replace("type: string", "type: text"), "v1.spec.secretName: Invalid enum value"),
        (json.dumps(crd_of(record(a={"type": "array", "items": record(b=5)}))), "v1.a.*.b: "),
        ("{{- if .Values.crds }}\n" + GOOD + "{{- end }}", "Helm template, render it"),
        (GOOD.replace("type: string", "title: a"), "v1.spec.secretName has no type"),
        (GOOD.replace("kind: Thing", "kind: A B"), "valid name at `spec.names.kind`"),
        (GOOD.partition("  versions:")[0], "`versions`"),
        (f"{GOOD}---\n{GOOD.replace('isCA', 'ca')}", "two different CRDs"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_gives_one_clear_line(tmp_path, text, cause):
    file = tmp_path / "crd.yaml"
    if text is not None:
        file.write_text(text)
    result = run_import(file)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in line
    assert str(file) in line


def test_a_folder_of_folders_is_not_called_empty(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/crd.yaml").write_text(GOOD)
    assert "subfolders are not read" in run_import(tmp_path).stderr


def test_an_empty_json_file_is_called_empty(tmp_path):
    (tmp_path / "crd.json").touch()
    assert "crd.json is empty" in run_import(tmp_path / "crd.json").stderr


def test_prose_is_wrapped_anew_and_a_list_is_kept():
    root = record() | {"description": "One\xa0of\nthese:\r\n- a\n- b"}
    source = run_import("-", stdin=crd_of(root)).stdout
    assert ast.get_docstring(ast.parse(source).body[-1]) == "One of these:\n- a\n- b"


def test_no_other_command_loads_the_importer():
    code = "import sys, reconcilekit.cli.dev; sys.exit('reconcilekit.cli.importer' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_built_in_kinds_come_from_the_cluster(tmp_path, control_plane, client, namespace):
    names = ("svc", "deployments.v1.apps", "CustomResourceDefinition", "hpa", "endpointslices")
    where = f"--kubeconfig={control_plane.kubeconfig}"
    # This shape would be called LabelSelector too.
    selector = record(matchLabels=record(), matchExpressions=record())
    file = tmp_path / "crd.json"
    file.write_text(json.dumps(crd_of(record(spec=record(a=selector, b=selector)))))
    kinds = await in_thread(
        imported, tmp_path / "builtin.py", file, where, *(f"--kind={name}" for name in names)
    )
    assert inspect.get_annotations(kinds.DeploymentSpec)["selector"] == "LabelSelector"
    older = inspect.get_annotations(kinds.HorizontalPodAutoscalerV1)
    assert older["spec"] == "HorizontalPodAutoscalerSpecV1 | None"
    assert rk.to_dict(kinds.HorizontalPodAutoscaler())["apiVersion"] == "autoscaling/v2"
    assert rk.to_dict(kinds.HorizontalPodAutoscalerV1())["apiVersion"] == "autoscaling/v1"

    control_plane.kubectl("create", "deployment", "web", "--image=a", "-n", namespace)
    await client.create(
        rk.from_dict(
            kinds.CustomResourceDefinition, crd_of(record(spec=SPEC), group=f"{namespace}.io")
        )
    )
    await client.create(
        kinds.EndpointSlice(
            metadata=rk.ObjectMeta(name="a", namespace=namespace), address_type="IPv4"
        )
    )
    assert not (await client.get(kinds.EndpointSlice, "a", namespace=namespace)).endpoints
    for cls, name, where in [
        (kinds.Service, "kubernetes", "default"),
        (kinds.Deployment, "web", namespace),
        (kinds.CustomResourceDefinition, f"things.{namespace}.io", None),
    ]:
        typed = rk.to_dict(await client.get(cls, name, namespace=where))
        raw = await client.get(
            rk.Untyped.of(typed["apiVersion"], typed["kind"]), name, namespace=where
        )
        assert typed["spec"] == without_nulls(raw["spec"])


def without_nulls(data):
    """Older servers write a template's `creationTimestamp` as null."""
    return json.loads(
        json.dumps(data), object_hook=lambda d: {k: v for k, v in d.items() if v is not None}
    )


async def test_a_cluster_gives_the_same_classes_as_the_file(tmp_path, control_plane, namespace):
    group, file = f"{namespace}.example.com", tmp_path / "crd.json"
    file.write_text(
        json.dumps(crd_of(record(spec=SPEC), group=group, versions=("v1", "v2")), sort_keys=True)
    )
    await control_plane.install(crds=file)
    where = f"--kubeconfig={control_plane.kubeconfig}"
    result = await in_thread(run_import, where, f"--kind=thing.{group}")
    assert result.stdout == run_import(file).stdout != ""

    result = await in_thread(run_import, where, f"--kind=nothing.{group}")
    [line] = result.stderr.splitlines()
    assert "serves no kind named 'nothing." in line
    result = await in_thread(run_import, where, f"--kind=thing.v3.{group}")
    assert "serves no kind named 'thing.v3." in result.stderr
