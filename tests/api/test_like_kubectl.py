"""Each test gives the same files and environment to the real kubectl and to the client."""

import datetime
import json
import os
import ssl

import anyio
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from reconcilekit.api.client import Client
from reconcilekit.api.errors import Unreachable
from reconcilekit.api.kubeconfig import load_config
from reconcilekit.model.errors import SetupError
from reconcilekit.testing.certificates import Authority
from reconcilekit.testing.control_plane import servers_of
from tests.api.helpers import cluster_of, encoded, kubeconfig, user_info, username, write_json
from tests.api.relays import front, tunnel


@pytest.fixture
def kubectl(control_plane, no_defaults, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)

    async def kubectl(command):
        done = await anyio.run_process(
            [servers_of(control_plane).binaries.kubectl, *command.split(), "--output=json"],
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    return kubectl


@pytest.fixture
def agreed_user(kubectl, monkeypatch):
    async def agreed_user(*paths):
        monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
        theirs = (await kubectl("auth whoami"))["status"]["userInfo"]
        async with Client.connect() as client:
            assert await user_info(client) == theirs
        return theirs["username"]

    return agreed_user


@pytest.fixture
def users(control_plane, plugin, tmp_path):
    """Parts of a kubeconfig's user. Its paths are relative to `tmp_path`."""
    certificate, key = control_plane.client_certificate("ada", groups=["team"])
    files = {"tls.crt": certificate, "tls.key": key, "both.pem": certificate + key}
    for name, text in (files | {"token": f"{control_plane.token}\r\n"}).items():
        (tmp_path / name).write_text(text)
    plugin.user["exec"]["command"] = "./login"
    issued = control_plane.client_certificate("grace")
    plugin.issues(clientCertificateData=issued[0], clientKeyData=issued[1], lifetime=3600)
    return {
        "token": {"token": control_plane.token},
        "stale token": {"token": "revoked"},
        "token file": {"tokenFile": "token"},
        "inline pair": {
            "client-certificate-data": encoded(certificate),
            "client-key-data": encoded(key),
        },
        "pair of files": {"client-certificate": "tls.crt", "client-key": str(tmp_path / "tls.key")},
        "pair in one file": {"client-certificate": "both.pem", "client-key": "both.pem"},
        "plugin": plugin.user,
        "as": {"as": "eve", "as-groups": ["a"], "as-user-extra": {"example.com/Scope": ["x"]}},
    }


@pytest.mark.parametrize(
    ("parts", "name"),
    [
        ("token", "admin"),
        ("token file", "admin"),
        ("inline pair", "ada"),
        ("pair of files", "ada"),
        ("pair in one file", "ada"),
        ("plugin", "grace"),
        ("stale token + token file", "admin"),
        ("token + inline pair", "ada"),
        ("token + plugin", "admin"),
        ("token file + plugin", "admin"),
        ("pair of files + plugin", "ada"),
        ("token + as", "eve"),
    ],
)
async def test_credentials_give_the_same_user(
    agreed_user, control_plane, users, tmp_path, parts, name
):
    user = {key: value for part in parts.split(" + ") for key, value in users[part].items()}
    config = kubeconfig(cluster_of(control_plane), user)
    assert await agreed_user(write_json(tmp_path / "config", config)) == name


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
async def test_a_plugin_is_told_the_same_and_its_token_is_used(
    agreed_user, control_plane, plugin, tmp_path, version
):
    plugin.user["exec"]["apiVersion"] = f"client.authentication.k8s.io/{version}"
    plugin.issues(token=control_plane.token, lifetime=3600)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    cluster = cluster_of(control_plane) | {
        "tls-server-name": "localhost",
        "extensions": [extension],
    }
    path = write_json(tmp_path / "config", kubeconfig(cluster, plugin.user))

    assert await agreed_user(path) == "admin"
    assert plugin.runs[0] == plugin.runs[-1]


async def test_several_files_merge_alike(agreed_user, kubectl, control_plane, users, tmp_path):
    first = kubeconfig({}, users["pair of files"], namespace="first") | {"clusters": []}
    cluster = {"server": f"{control_plane.url}/", "certificate-authority": "ca.crt"}
    second = kubeconfig(cluster, users["token"] | users["as"], namespace="second")
    paths = [
        tmp_path / "missing",
        write_json(tmp_path / "config", first),
        write_json(tmp_path / "other/config", second | {"current-context": "absent"}),
    ]
    bundle = f"# Zürich\n{Authority().certificate}\n{control_plane.ca_file.read_text()}"
    (tmp_path / "other/ca.crt").write_text(bundle, newline="\r\n")

    assert await agreed_user(*paths) == "ada"
    [chosen] = (await kubectl("config view --minify"))["contexts"]
    assert load_config().namespace == chosen["context"]["namespace"] == "first"


@pytest.mark.parametrize(
    ("user", "name"), [({"tokenFile": "../token"}, "admin"), ({"command": "../login"}, "grace")]
)
async def test_paths_lead_up_from_a_linked_folder_and_not_from_its_target(
    agreed_user, control_plane, users, tmp_path, user, name
):
    if "command" in user:
        user = {"exec": users["plugin"]["exec"] | user}
    write_json(tmp_path / "dotfiles/kube/config", kubeconfig(cluster_of(control_plane), user))
    (tmp_path / ".kube").symlink_to("dotfiles/kube")
    assert await agreed_user(tmp_path / ".kube/config") == name


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda config: json.dumps(config, indent="\t").encode(), id="tabbed JSON"),
        pytest.param(lambda config: yaml.dump(config).encode("utf-16"), id="UTF-16"),
        pytest.param(
            lambda config: yaml.dump(config, line_break="\r\n").encode("utf-8-sig"), id="Notepad"
        ),
        pytest.param(lambda config: yaml.dump(config).replace("\n", "\t\n").encode(), id="tabs"),
    ],
)
async def test_a_file_is_read_however_it_was_saved(agreed_user, control_plane, tmp_path, save):
    path = tmp_path / "config"
    path.write_bytes(save(json.loads(control_plane.kubeconfig.read_text())))
    assert await agreed_user(path) == "admin"


@pytest.mark.parametrize("header", [{"kind": "Confg"}, {"kind": "Secret"}, {"apiVersion": "v2"}])
async def test_another_kind_of_file_is_refused_alike(agreed_user, control_plane, tmp_path, header):
    config = json.loads(control_plane.kubeconfig.read_text())
    path = write_json(tmp_path / "config", config | header)
    with pytest.raises(AssertionError, match="error loading config file"):
        await agreed_user(path)
    with pytest.raises(SetupError, match=f"not a valid kubeconfig.*{next(iter(header))}"):
        load_config(path)

    del config["kind"], config["apiVersion"]
    assert await agreed_user(write_json(path, config)) == "admin"


@pytest.mark.parametrize(
    ("proxy_url", "no_proxy", "proxied"),
    [
        (False, "", True),
        (False, "example.com, 0.0.0.0/8", False),
        (False, "0.0.0.0:1", True),
        (True, "*", True),
    ],
)
async def test_the_same_requests_take_the_proxy(
    agreed_user, control_plane, tmp_path, monkeypatch, proxy_url, no_proxy, proxied
):
    # This address reaches the local server too, but is not exempt from proxies as loopback is.
    server = str(URL(control_plane.url).with_host("0.0.0.0"))
    cluster = cluster_of(control_plane) | {"server": server, "tls-server-name": "localhost"}
    async with tunnel(control_plane) as (url, requests):
        monkeypatch.setenv("NO_PROXY", no_proxy)
        if proxy_url:
            cluster["proxy-url"] = url
        else:
            monkeypatch.setenv("HTTPS_PROXY", url)
        config = kubeconfig(cluster, {"token": control_plane.token})
        assert await agreed_user(write_json(tmp_path / "config", config)) == "admin"
    by_kubectl = {"Go-http-client" in request for request in requests}
    assert by_kubectl == ({True, False} if proxied else set())


def without_key_identifiers():
    """An authority, and a certificate with its key, as older clusters have them."""
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    signer, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer = x509.Name.from_rfc4514_string("CN=kubernetes")

    def sign(subject, holder, extension):
        builder = x509.CertificateBuilder(
            issuer, subject, holder.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(signer, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    names = x509.SubjectAlternativeName([x509.DNSName("kubernetes")])
    pair = sign(x509.Name.from_rfc4514_string("CN=api"), key, names) + key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return sign(issuer, signer, x509.BasicConstraints(ca=True, path_length=None)), pair


async def test_certificates_of_older_clusters_are_accepted_and_still_verified(
    agreed_user, control_plane, tmp_path, monkeypatch
):
    def as_from_python_3_13(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    authority, pair = without_key_identifiers()
    (tmp_path / "ca.crt").write_bytes(authority)
    (tmp_path / "pair.pem").write_bytes(pair)
    user = {"token": control_plane.token}

    async with front(control_plane, tmp_path / "pair.pem") as url:
        cluster = {"server": url, "certificate-authority": str(tmp_path / "ca.crt")}
        named = kubeconfig(cluster | {"tls-server-name": "kubernetes"}, user)
        assert await agreed_user(write_json(tmp_path / "config", named)) == "admin"
        async with Client.connect(kubeconfig=kubeconfig(cluster, user)) as client:
            with pytest.raises(Unreachable, match="TLS failed: IP address mismatch"):
                await username(client)
