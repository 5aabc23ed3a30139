"""What is wrong with a member's Secret, or with a fleet's declaration, is named at once."""

import base64
import json
import subprocess
import sys
import types

import pytest
import yaml
from kubernetes_asyncio.client import V1ConfigMap

import reconcilekit as rk
from reconcilekit.runtime.fleet.record import Record, patch_to, read_record
from reconcilekit.runtime.fleet.secret_formats import listing_in
from tests.support.gadgets import FINALIZER, Gadget, Noting
from tests.support.members import argo_cd_secret, kubeconfig_of, member_secret

TOKEN = "hunter2-hunter2"
PLANE = types.SimpleNamespace(
    url="https://member.invalid",
    token=TOKEN,
    ca_file=types.SimpleNamespace(read_bytes=lambda: b"x"),
)
EXEC = {"command": "get-token", "apiVersion": "client.authentication.k8s.io/v1", "args": [TOKEN]}
NO_CA = {"certificate-authority-data": None}


def listed(secret, **options):
    data = {
        key: base64.b64encode(text.encode()).decode() for key, text in secret["stringData"].items()
    }
    return listing_in(
        json.dumps(secret | {"data": data}).encode(), rk.Fleet(namespace="f", **options)
    )


def with_kubeconfig(**options):
    return member_secret("f", "eu", kubeconfig_of(PLANE, **options))


def from_argo(**options):
    return argo_cd_secret("f", "eu", PLANE, **options)


@pytest.mark.parametrize(
    ("secret", "option"),
    [
        (with_kubeconfig(exec=EXEC), "allow_exec"),
        (with_kubeconfig(tokenFile="/var/run/token"), "allow_files"),
        (with_kubeconfig(**{"client-certificate": "a", "client-key": "b"}), "allow_files"),
        (with_kubeconfig(cluster=NO_CA | {"certificate-authority": "ca.crt"}), "allow_files"),
        (with_kubeconfig(cluster=NO_CA | {"insecure-skip-tls-verify": True}), "allow_insecure"),
        (with_kubeconfig(server="HTTP://member.invalid"), "allow_insecure"),
        (from_argo(config={"bearerToken": None, "execProviderConfig": EXEC}), "allow_exec"),
        (from_argo(config={"tlsClientConfig": {"insecure": True}}), "allow_insecure"),
    ],
)
def test_what_is_unsafe_is_refused_until_the_author_allows_it(secret, option):
    refused = listed(secret)
    assert (refused.name, refused.access) == ("eu", None)
    assert refused.refusal.startswith(f"Secret f/{secret['metadata']['name']}: ")
    assert f"{option}=True" in refused.refusal
    assert TOKEN not in refused.refusal
    assert listed(secret, **{option: True}).access


@pytest.mark.parametrize(
    ("secret", "words"),
    [
        (member_secret("f", "eu", ""), "no key `kubeconfig`"),
        (member_secret("f", "eu", f"token: {TOKEN}: [x"), "not YAML"),
        (member_secret("f", "eu", TOKEN), "not YAML with a kubeconfig"),
        (member_secret("f", "eu", "{}"), "no context"),
        (member_secret("f", "eu", "a: &a [x, x]\nb: [*a, *a]"), "YAML aliases"),
        (member_secret("f", "eu", f"a: [{'x,' * 20_000}]"), "too much"),
        (with_kubeconfig(server=f"https://me:{TOKEN}@member.invalid"), "server must be a URL"),
        (with_kubeconfig(**{"client-key-data": f"{TOKEN}!"}), "not a valid kubeconfig"),
        (from_argo(config=f'{{"bearerToken": {TOKEN}}}'), "not Argo CD's JSON"),
        (from_argo(config={"bearerToken": [TOKEN]}), "bearerToken"),
        (from_argo(config="{}"), "no credentials"),
        (from_argo(config={"username": "me", "password": TOKEN}), "not supported"),
        (from_argo(config={"awsAuthConfig": {"clusterName": "eu"}}), "execProviderConfig"),
        (from_argo(namespaces="Not_A_Namespace"), "cannot be a namespace"),
    ],
)
def test_a_broken_secret_is_refused_without_its_credentials(secret, words):
    listing = listed(secret)
    assert (listing.name, listing.access) == ("eu", None)
    assert words in listing.refusal
    assert TOKEN not in listing.refusal + repr(listing)


def test_secrets_as_people_save_them_read_like_clean_ones():
    text = "\ufeff" + yaml.safe_dump(kubeconfig_of(PLANE)).replace("\n", "\r\n")
    assert listed(member_secret("f", "eu", text)) == listed(with_kubeconfig())
    clean, saved = from_argo(namespaces="a,b"), from_argo(namespaces="a, b,")
    saved["stringData"] = {key: f"\ufeff{text}\r\n" for key, text in saved["stringData"].items()}
    assert listed(saved) == listed(clean)
    assert listed(clean).access.namespaces == ("a", "b")


@pytest.mark.parametrize(
    ("text", "record"),
    [
        ('{"v":1,"clusters":["a","b"]}', Record(1, frozenset("ab"))),
        ('{"v":1,"clusters":["a"],"orphan":true}', Record(1, frozenset("a"), orphan=True)),
    ],
)
def test_version_1_of_the_record_of_members(text, record):
    assert read_record(rk.ObjectMeta(annotations={FINALIZER: text}), FINALIZER) == record
    assert patch_to(record, rk.ObjectMeta(), FINALIZER)["metadata"]["annotations"] == {
        FINALIZER: text
    }


class Releasing(Noting):
    async def released(self, keys):
        pass


class Batches(rk.BatchReconciler[Gadget]):
    owns = (rk.Watch(V1ConfigMap, in_fleet=True),)

    def batch_key(self, obj):
        return "all"

    async def reconcile_batch(self, batch, ctx):
        pass


def add(reconciler, **options):
    rk.Manager(fleet=rk.Fleet(namespace="f")).add(reconciler, **options)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (rk.Fleet, "either namespace="),
        (lambda: rk.Fleet(namespace="No Such"), "cannot be a namespace"),
        (lambda: rk.Fleet(provider=[]), "async def clusters"),
        (lambda: rk.Fleet(namespace="f", timeout=0), "above 0"),
        (lambda: rk.Manager(fleet="f"), "must be an rk.Fleet"),
        (lambda: rk.Manager().add(Noting(), in_fleet=True), "has no fleet"),
        (lambda: add(Releasing(), in_fleet=True), "cluster="),
        (lambda: add(Noting(owns=Batches.owns)), "Add `finalizer"),
        (lambda: add(Noting(owns=Batches.owns, finalizer=FINALIZER), in_fleet=True), "at home"),
        (lambda: add(Batches()), "only for an rk.Reconciler"),
        (lambda: rk.Watch(Gadget, to=lambda obj, cache: (), in_fleet=True), "only for `owns`"),
    ],
)
def test_a_mistake_in_the_code_names_the_way_out(mistake, words):
    with pytest.raises(rk.SetupError, match=words):
        mistake()


def test_without_a_fleet_none_of_it_is_imported():
    code = "import sys, reconcilekit as rk; rk.Manager(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [one for one in modules if ".fleet." in one] == ["reconcilekit.runtime.fleet.base"]
