"""tests/cli/test_chart.py scrapes a self-signed port, with the RBAC that `manifests` gives."""

import asyncio
import json
import ssl

import aiohttp
import pytest
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.api.client import rest_client_of
from reconcilekit.runtime import certwatcher
from reconcilekit.runtime.secure_metrics import access
from reconcilekit.testing.certificates import Authority
from tests.support.gadgets import Gadget, Noting, running
from tests.support.looking import Port
from tests.support.reviews import allow, webhook
from tests.support.waiting import eventually


@pytest.fixture
def token_of(control_plane, client, namespace):
    async def is_granted(name):
        spec = {"user": f"system:serviceaccount:{namespace}:{name}"}
        spec["nonResourceAttributes"] = {"path": "/metrics", "verb": "get"}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        body = json.dumps({"spec": spec}).encode()
        reply = await rest_client_of(client).connection.request("POST", path, body=body)
        return json.loads(reply)["status"]["allowed"]

    async def make(name, *, may_read):
        kubectl, role = control_plane.kubectl, f"{namespace}-{name}"
        kubectl("create", "serviceaccount", name, "-n", namespace)
        if may_read:
            kubectl("create", "clusterrole", role, "--verb=get", "--non-resource-url=/metrics")
            account = f"--serviceaccount={namespace}:{name}"
            kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", account)
            await eventually(lambda: is_granted(name))
        return kubectl("create", "token", name, "-n", namespace).strip()

    return make


async def test_only_those_whom_the_cluster_allows_get_the_metrics(
    new_manager, token_of, proxy, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(certwatcher, "RELOAD_SECONDS", 0.02)
    plain, secure = Port(), Port()
    reader = await token_of("reader", may_read=True)
    stranger = await token_of("stranger", may_read=False)

    def mount():
        authority = Authority()
        for name, text in zip(("tls.crt", "tls.key"), authority.issue_server(), strict=True):
            (tmp_path / name).write_text(text)
        return ssl.create_default_context(cadata=authority.certificate)

    async def get(token, path="/metrics"):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with (
            aiohttp.ClientSession() as session,
            session.get(f"https://{secure.address}{path}", headers=headers, ssl=trust) as reply,
        ):
            return reply.status, "workqueue_depth" in await reply.text()

    trust = mount()
    manager = new_manager(
        kubeconfig=proxy.kubeconfig,
        http=plain.address,
        metrics_address=secure.address,
        metrics_cert_dir=tmp_path,
        webhook_address="127.0.0.1:0",
        webhook_cert_dir=tmp_path,
    )
    manager.add(Noting())
    manager.add_webhook(webhook(Gadget, validate=allow))
    manager.add_ready_check("never", lambda: False)
    with capture_logs() as logs:
        async with running(manager):
            for _ in range(2):
                assert await get(reader) == (200, True)
                assert await get(stranger) == (403, False)
                for token in (None, "made-up", "sécret"):
                    assert await get(token) == (401, False)
            assert len(proxy.seen(path="/tokenreviews")) == 3
            assert len(proxy.seen(path="/subjectaccessreviews")) == 2

            # As from a file that ends in a newline. aiohttp's own error quotes the header.
            answer, ask = await asyncio.open_connection(*secure.address.split(":"), ssl=trust)
            ask.write(f"GET /metrics HTTP/1.1\r\nAuthorization: Bearer {reader}\n\r\n\r\n".encode())
            assert b" 400 " in await answer.readline()
            ask.close()

            assert await get(reader, "/debug/top") == (404, False)
            status, text = await plain.get("/metrics")
            assert (status, "--metrics-address" in text) == (404, True)
            assert (await plain.get("/debug/top"))[0] == 200
            assert "[-]never failed" in (await plain.get("/readyz/webhooks"))[1]

            trust = mount()
            await eventually(lambda: "reloaded the metrics' certificate" in str(logs))
            assert await get(reader) == (200, True)
    assert reader not in str(logs) + caplog.text


async def test_a_verdict_expires_and_an_operator_without_the_permission_lets_nobody_in(
    control_plane, client, namespace, token_of
):
    header, now = f"Bearer {await token_of('reader', may_read=True)}", 0.0
    gate = access.Access(rest_client_of(client).connection, lambda: now)

    async def has_status_after(seconds, status):
        nonlocal now
        now += seconds
        return (await gate.verdict_on(header)).status == status

    assert await has_status_after(0, 200)
    async with rk.Client.connect(kubeconfig=control_plane.kubeconfig_for("nobody")) as nobody:
        unable = access.Access(rest_client_of(nobody).connection)
        with capture_logs() as logs:
            for one in (header, header, "Bearer a"):
                assert (await unable.verdict_on(one)).status == 503
    (line,) = logs
    assert "tokenreviews" in line["error"]
    assert "manifests --metrics-address" in line["hint"]

    control_plane.kubectl("delete", "clusterrolebinding", f"{namespace}-reader")
    assert await has_status_after(access.ALLOWED_SECONDS - 1, 200)
    await eventually(lambda: has_status_after(access.ALLOWED_SECONDS, 403))


async def test_many_bad_tokens_cost_few_reviews_and_keep_no_known_scraper_out(proxy, token_of):
    header, now = f"Bearer {await token_of('reader', may_read=True)}", 0.0
    async with rk.Client.connect(kubeconfig=proxy.kubeconfig) as client:
        gate = access.Access(rest_client_of(client).connection, lambda: now)
        assert (await gate.verdict_on(header)).status == 200
        now += access.ALLOWED_SECONDS
        statuses = [(await gate.verdict_on(f"Bearer bad-{one}")).status for one in range(30)]
        assert statuses == [401] * 10 + [429] * 20
        assert (await gate.verdict_on(header)).status == 200
        assert len(proxy.seen(path="/tokenreviews")) == 12
        now += 1
        assert (await gate.verdict_on("Bearer bad-29")).status == 401


def test_the_verdicts_that_are_remembered_are_bounded():
    remembered = access.Remembered(10, lambda: 0)
    digests = [str(number).encode() for number in range(access.MOST_REMEMBERED + 1)]
    for digest in digests:
        remembered.put(digest, access.UNKNOWN)
    assert [digest for digest in digests if not remembered.get(digest)] == [b"0"]


async def test_a_set_up_that_cannot_work_is_refused(new_manager, tmp_path):
    for options, told in [
        ({"metrics_cert_dir": tmp_path}, "Add --metrics-address"),
        ({"metrics_cert_dir": tmp_path, "metrics_address": "127.0.0.1:0"}, "metrics' certificate"),
    ]:
        (manager := new_manager(**options)).add(Noting())
        with pytest.raises(rk.SetupError, match=told):
            await manager.serve()
