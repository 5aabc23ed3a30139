import json
import os

import pytest

import reconcilekit as rk
from reconcilekit.api.client import Client
from reconcilekit.api.kubeconfig import load_config
from reconcilekit.model.errors import SetupError
from tests.api.helpers import kubeconfig, write_json
from tests.support.gadgets import Noting

pytestmark = pytest.mark.usefixtures("no_defaults")

CLUSTER = {"server": "https://127.0.0.1:1"}
PLUGIN = {"command": "login", "apiVersion": "client.authentication.k8s.io/v1"}


def test_the_argument_beats_the_variable_which_beats_the_home_folder(tmp_path, monkeypatch):
    write_json(tmp_path / ".kube/config", kubeconfig(CLUSTER, {}, namespace="home"))
    assert load_config().namespace == "home"

    listed = write_json(tmp_path / "listed", kubeconfig(CLUSTER, {}, namespace="listed"))
    monkeypatch.setenv("KUBECONFIG", str(listed))
    assert load_config().namespace == "listed"

    given = write_json(tmp_path / "given", kubeconfig(CLUSTER, {}))
    assert load_config(given).namespace == "default"


def test_in_a_list_the_first_file_to_name_something_supplies_all_of_it(tmp_path, monkeypatch):
    first = {"current-context": "x", "users": [{"name": "u", "user": {"tokenFile": "token"}}]}
    second = kubeconfig(CLUSTER | {"certificate-authority": "ca.crt"}, {"as": "loser"})
    paths = [
        tmp_path / "missing",
        write_json(tmp_path / "empty", {"clusters": None, "current-context": ""}),
        write_json(tmp_path / "one/config", first),
        write_json(tmp_path / "two/config", second | {"current-context": "other"}),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", *map(str, paths)]))

    settings = load_config()

    assert settings.user.as_user == ""
    assert settings.user.token_file == str(tmp_path / "one/token")
    assert settings.cluster.certificate_authority == str(tmp_path / "two/ca.crt")


def test_a_repeated_kind_is_read_as_kubectl_reads_it(control_plane, tmp_path):
    path = tmp_path / "config"
    path.write_text(control_plane.kubectl("config", "view", "--raw") + "kind: Config\n")
    assert control_plane.kubectl("config", "current-context", f"--kubeconfig={path}")
    assert load_config(path).cluster.server == control_plane.url


def test_a_file_that_kubectl_wrote_gives_the_same_cluster_and_user(control_plane, tmp_path):
    path = tmp_path / "config"
    for command in (
        "set-cluster c --server=https://127.0.0.1:1/prefix --tls-server-name=api",
        "set-credentials u --exec-command=login --exec-api-version=" + PLUGIN["apiVersion"],
        "set-credentials unused --username=a --password=b",
        "set-context x --cluster=c --user=u --namespace=team",
    ):
        control_plane.kubectl("--kubeconfig", path, "config", *command.split())

    settings = load_config(path, context="x")

    assert settings.cluster.server == "https://127.0.0.1:1/prefix"
    assert settings.cluster.tls_server_name == "api"
    assert settings.user.plugin.command == "login"
    assert settings.namespace == "team"


def test_no_kubeconfig_at_all_gives_both_ways_out():
    with pytest.raises(SetupError, match=r"--kubeconfig.*reconcilekit dev"):
        load_config()


def test_a_mistyped_variable_does_not_fall_through_to_the_pods_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")
    with pytest.raises(SetupError, match="automountServiceAccountToken"):
        load_config()
    with pytest.raises(SetupError, match="drop --context"):
        load_config(context="prod")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "typo"))
    with pytest.raises(SetupError, match=r"KUBECONFIG names no file.*typo"):
        load_config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ('users:\n- user:\n    token: "hunter2\n', r"line \d: broken YAML"),
        pytest.param("[" * 900 + "]" * 900, "nested too deeply", id="deep"),
        ("hunter2\0", "not YAML text at byte 7"),
        ("token: !!int hunter2", "does not fit its YAML type"),
        ("users: &loop [*loop]", "not a valid kubeconfig"),
        ("hunter2", "not a valid kubeconfig"),
        ("", "no context is selected"),
        ("users: [{name: u}, {name: u}]", "used twice"),
        (json.dumps(kubeconfig(CLUSTER, {}) | {"current-context": "y"}), "'y'.*one of: 'x'"),
        (r'contexts: [{name: "a \e[0m"}]', r"one of: 'a \\x1b\[0m'"),
        (json.dumps(kubeconfig(CLUSTER, {}) | {"users": []}), "no user named 'u'"),
    ],
)
def test_a_bad_file_is_named_with_what_is_wrong(tmp_path, text, message):
    path = tmp_path / "config"
    if text is not None:
        path.write_text(text)
    with pytest.raises(SetupError, match=message) as raised:
        load_config(path)
    assert str(path) in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("cluster", "user", "message"),
    [
        ({"server": "127.0.0.1:1"}, {}, "server must be a URL"),
        ({"server": "https://127.0.0.1:port"}, {}, "server must be a URL"),
        ({"server": "https://me:hunter2@127.0.0.1:1"}, {}, "no password"),
        ({"certificate-authority": "a", "insecure-skip-tls-verify": True}, {}, "Remove one"),
        ({"certificate-authority": "a", "certificate-authority-data": "YQ=="}, {}, "Remove one"),
        ({"certificate-authority": "absent.crt"}, {}, "Cannot read the certificate-authority"),
        ({"certificate-authority-data": "YQ=="}, {}, "not a PEM certificate"),
        ({"certificate-authority-data": "/w=="}, {}, "not a PEM certificate"),
        ({}, {"auth-provider": {"name": "oidc"}}, "auth-provider is not supported"),
        ({}, {"username": "me", "password": "hunter2"}, "username is not supported"),
        ({}, {"token": ["hunter2"]}, r"\$\.token"),
        ({}, {"token": "hunter2\nmore"}, "line break"),
        ({}, {"tokenFile": "absent"}, "Cannot read the tokenFile"),
        ({}, {"client-key-data": "hunter2!"}, "client-key-data"),
        ({}, {"client-key-data": "YQ=="}, "go together"),
        ({}, {"client-key-data": "YQ==", "client-certificate-data": "YQ=="}, "PEM pair"),
        ({}, {"as-groups": ["admins"]}, "Set `as` too"),
        ({}, {"exec": PLUGIN | {"apiVersion": "v1alpha1"}}, "exec.apiVersion"),
        ({}, {"exec": PLUGIN | {"interactiveMode": "Always"}}, "interactiveMode"),
    ],
)
async def test_what_cannot_work_is_refused_by_name_when_connecting(cluster, user, message):
    with pytest.raises(SetupError, match=message) as raised:
        async with Client.connect(kubeconfig=kubeconfig(CLUSTER | cluster, user)):
            pass
    assert "hunter2" not in str(raised.value)


async def test_a_manager_does_not_take_an_empty_kubeconfig_for_the_default_one():
    manager = rk.Manager(kubeconfig={})
    manager.add(Noting())
    with pytest.raises(SetupError, match="no context is selected"):
        await manager.serve()


def test_settings_do_not_show_their_secrets():
    assert "hunter2" not in repr(load_config(kubeconfig(CLUSTER, {"token": "hunter2"})))
