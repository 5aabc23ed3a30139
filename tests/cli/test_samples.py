import json

import pytest

from reconcilekit.cli.samples import read_samples
from reconcilekit.model.errors import SetupError


def config_map(name):
    return f"apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {name}\n"


TWO = config_map("a") + "---\n" + config_map("b")
LIST = {
    "apiVersion": "v1",
    "kind": "List",
    "items": [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": n}} for n in "ab"],
}


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(f"---\n# nothing\n---\n{TWO}---\n".encode(), id="empty documents"),
        pytest.param(TWO.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(TWO.encode("utf-8-sig"), id="BOM"),
        pytest.param(TWO.encode("utf-16"), id="UTF-16"),
        pytest.param(json.dumps(LIST).encode(), id="List"),
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "sample.yaml").write_bytes(data)
    assert [sample.name for sample in read_samples([tmp_path / "sample.yaml"])] == ["a", "b"]


def test_bare_values_mean_what_they_do_to_kubectl(control_plane, tmp_path):
    path = tmp_path / "sample.yaml"
    values = "12:30 8080:22 -1:30.5 2030-01-02 = 0x1f 017 1_000 1.5 yes off ~"
    values += " y N 'y' yn 1e3 -1.5E3 25e-1 -.5 '1e3' 1e 12e4567 0o17 -0o7 0o8 08 1.2.3"
    path.write_text(config_map("a") + "values:\n" + "".join(f"- {one}\n" for one in values.split()))
    theirs = control_plane.kubectl("label", "--local", "-f", path, "a=b", "--output=json")
    [sample] = read_samples([path])
    assert sample.manifest["values"] == json.loads(theirs)["values"]


def test_bare_keys_mean_what_they_do_to_kubectl(control_plane, tmp_path):
    path = tmp_path / "sample.yaml"
    keys = ["y", "off", "1", "0", "08", "1e3", "1.5", "0x1f", "12:30", "'2.0'"]
    path.write_text(config_map("a") + "values:\n" + "".join(f"  {k}: {k!r}\n" for k in keys))
    theirs = control_plane.kubectl("label", "--local", "-f", path, "a=b", "--output=json")
    [sample] = read_samples([path])
    assert sample.manifest["values"] == json.loads(theirs)["values"]
    assert len(sample.manifest["values"]) == len(keys)


def test_a_folder_gives_its_yaml_and_json_files_in_order(tmp_path):
    (tmp_path / "2.yml").write_text(config_map("b"))
    (tmp_path / "1.yaml").write_text(config_map("a"))
    (tmp_path / "3.json").write_text(json.dumps(LIST, indent="\t"))
    (tmp_path / "._1.yaml").write_bytes(b"\0")
    (tmp_path / "README.md").write_text("# Samples")
    assert [sample.name for sample in read_samples([tmp_path])] == ["a", "b", "a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no objects"),
        ("- a\n- b\n", "document 1 is not a Kubernetes object"),
        (config_map("a") + "---\nkind: Secret\n", "document 2 has no apiVersion"),
        ("apiVersion: v1\nkind: Secret\nmetadata:\nname: a\n", "has no metadata.name"),
        (config_map("123"), "metadata.name must be text"),
        (config_map("a") + " data: [\n", "line 5: broken YAML"),
        (config_map("a") + "immutable: !!bool maybe\n", "does not fit its YAML type"),
    ],
)
def test_a_file_that_cannot_be_applied_is_refused_with_the_place(tmp_path, text, message):
    (tmp_path / "sample.yaml").write_text(text)
    with pytest.raises(SetupError, match=rf"sample\.yaml.*{message}"):
        read_samples([tmp_path / "sample.yaml"])


def test_json_that_is_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "sample.json").write_text("[" * 100_000)
    with pytest.raises(SetupError, match=r"sample\.json.*nested too deeply"):
        read_samples([tmp_path / "sample.json"])
