"""What `dev` prints for passes and log lines, in a pipe and on a terminal."""

import contextlib
import io
import re

import anyio
import pytest
from kubernetes_asyncio.client import V1ConfigMap
from rich.cells import cell_len

import reconcilekit as rk
from reconcilekit.cli.dev.access import USER, with_way_out
from reconcilekit.cli.dev.logs import LogRenderer
from reconcilekit.cli.dev.passes import PassPrinter
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.runtime.manager import runtime_of
from reconcilekit.telemetry import logs
from tests.support.gadgets import FINALIZER, NO_RETRIES, Gadget, Noting, config_map, gadget, running
from tests.support.members import argo_cd_secret
from tests.support.waiting import eventually

HOSTILE = "\x1b]0;title\x07\x9b2J\r\u202e[red]"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J\r\u202e[red]"
COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module", autouse=True)
def _gadgets(control_plane):
    anyio.run(control_plane.install, Gadget)


@pytest.fixture
def watch(control_plane, namespace, monkeypatch):
    """Runs a reconciler with `dev`'s output, which goes to `stream`, and waits for a pass."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)

    @contextlib.asynccontextmanager
    async def watch(reconciler, stream, fleet=None, *, at_home=False):
        manager = rk.Manager(
            kubeconfig=control_plane.kubeconfig, namespaces=[namespace], fleet=fleet
        )
        manager.add(reconciler, backoff=NO_RETRIES, in_fleet=bool(fleet) and not at_home)
        runtime = runtime_of(manager)
        with contextlib.redirect_stderr(stream):
            screen = Screen()
            monkeypatch.setattr(logs, "_renderer", LogRenderer(screen))
            runtime.spec.observers.append(lambda name: PassPrinter(screen, runtime, name, False))
            async with running(manager):
                await eventually(lambda: "Gadget" in stream.getvalue())
                yield manager

    return watch


def passes_in(stream, namespace):
    """Without the clock, the padding and the time that each took."""
    found = re.findall(r"(?m)^\d\d:\d\d:\d\d (Gadget .*?) +[\d.]+ m?s(  \S.*)?$", stream.getvalue())
    return [" ".join(" ".join(one).split()).replace(namespace, "ns") for one in found]


async def test_a_line_says_what_the_pass_wrote_through_any_client(watch, client, namespace):
    class Writing(Noting):
        async def finalize(self, obj, ctx):
            await ctx.client.delete(V1ConfigMap, "child")

    async def act(obj, ctx):
        await ctx.apply(config_map(namespace, "child"))
        if obj.spec.size == 1:
            admin = ctx.client.impersonate(user="system:kube-controller-manager")
            with pytest.raises(rk.Forbidden):
                await admin.create(config_map(namespace, "refused"))
            await client.create(config_map(namespace) | {"metadata": generated})
            await client.create(config_map("default", namespace))
            obj.status.note = "done"
            return rk.Poll(after=300)
        return None

    generated, pipe = {"generateName": "made-", "namespace": namespace}, io.StringIO()
    obj = await client.create(gadget(namespace))
    async with watch(Writing(act, finalizer=FINALIZER), pipe) as manager:
        await manager.wait_settled()
        await client.patch(obj, {"spec": {"size": 2}})
        await manager.wait_settled()
        await client.delete(obj)
        await manager.wait_settled()

    first, *others = passes_in(pipe, namespace)
    assert re.fullmatch(
        r"Gadget ns/one initial poll in 5 min add finalizer, apply ConfigMap/child, "
        r"create ConfigMap/made-\w{5} ConfigMap/default/ns, patch status",
        first,
    )
    assert others[0].startswith("Gadget ns/one update settled")
    assert others[1] == "Gadget ns/one delete settled delete ConfigMap/child, remove finalizer"
    assert "\x1b" not in pipe.getvalue()


async def test_a_batch_has_one_line_and_names_the_objects_that_failed(watch, client, namespace):
    class Batches(rk.BatchReconciler[Gadget]):
        batch_window = 0.05

        def batch_key(self, obj):
            return "all"

        async def reconcile_batch(self, batch, ctx):
            for obj in batch.due:
                obj.status.note = "seen"
            return {rk.Key(namespace, "g0"): rk.TerminalError("too small")}

    for number in range(10):
        await client.create(gadget(namespace, f"g{number}"))
    async with watch(Batches(), pipe := io.StringIO()):
        pass

    assert re.fullmatch(
        r"Gadget batch all \(10 due\) initial 1 failed patch status( Gadget/ns/g\d){8} and 2 more",
        passes_in(pipe, namespace)[0],
    )
    assert f" {namespace}/g0: too small\n" in pipe.getvalue()


async def test_other_clusters_are_named(watch, client, namespace, control_plane):
    async def act(obj, ctx):
        await ctx.client_for("").create(config_map(namespace, "at-home"))
        await ctx.client.create(config_map(namespace, "beside-it"))
        obj.status.note = "seen"

    await client.create(gadget(namespace))
    await client.create(argo_cd_secret(namespace, "edge", control_plane, namespaces=namespace))
    async with watch(Noting(act), pipe := io.StringIO(), rk.Fleet(namespace=namespace)):
        pass

    assert passes_in(pipe, namespace)[0] == (
        "Gadget ns/one@edge initial settled "
        "create ConfigMap/at-home@(home) ConfigMap/beside-it, patch status"
    )


async def test_a_member_that_is_connecting_or_down_is_the_result(
    watch, client, namespace, control_plane, rk_fleet
):
    async def act(obj, ctx):
        await ctx.client_for("edge").list(V1ConfigMap, namespace=namespace)

    edge = await rk_fleet.join("edge", plane=control_plane)
    await client.create(gadget(namespace))
    fleet, pipe = rk.Fleet(namespace=namespace, timeout=30), io.StringIO()
    async with watch(Noting(act), pipe, fleet, at_home=True) as manager:
        await manager.wait_settled()
        edge.proxy.refuse()
        await client.patch(gadget(namespace), {"spec": {"size": 2}})
        await eventually(manager.failures)

    results = [one.split(" ", 3)[3] for one in passes_in(pipe, namespace)]
    assert list(dict.fromkeys(results)) == ["cluster connecting", "settled", "cluster down"]


async def test_on_a_terminal_all_fits_and_users_text_stays_text(watch, client, namespace):
    async def act(obj, ctx):
        ctx.log.warning(f"{HOSTILE}\n00:00:00 forged", wide="語" * 50, **{HOSTILE: HOSTILE})
        for number in range(5):
            await ctx.apply(config_map(namespace, f"a-child-with-a-long-name-{number}"))
        raise ValueError(f"{HOSTILE} {'word ' * 30}")

    await client.create(gadget(namespace, "long" * 25))
    async with watch(Noting(act), terminal := Terminal()):
        pass

    shown = COLOUR.sub("", terminal.getvalue())
    lines = shown.split("\n")
    assert shown != terminal.getvalue()
    assert all(line.isprintable() for line in lines)
    assert f"ValueError: {SPELT_OUT}" in shown
    assert "\n         00:00:00 forged\n" in shown
    assert re.search(r"(?m)^ {44}initial  failed +[\d.]+ m?s\n {11}apply ConfigMap/a-child", shown)
    assert re.findall(r'File ".*/(.*)"', shown) == ["gadgets.py", "test_output.py"]
    assert [one for one in lines if cell_len(one) > 80 and 'File "' not in one] == []


@pytest.mark.parametrize(
    ("refused", "limited_to", "arguments"),
    [
        (
            '"pods/log" in API group "" in the namespace "a"',
            ["a"],
            '"pods", verbs=["get"], subresource="log"',
        ),
        (
            '"jobs" in API group "batch" in the namespace "b"',
            ["a"],
            '"batch/jobs", verbs=["get"], namespace="b"',
        ),
        (
            '"pods" in API group "" at the cluster scope',
            ["a"],
            '"pods", verbs=["get"], cluster_wide=True',
        ),
        ('"pods" in API group "" at the cluster scope', [], '"pods", verbs=["get"]'),
    ],
)
def test_the_way_out_of_a_refusal_is_a_permission_for_its_place(refused, limited_to, arguments):
    advice = with_way_out(f'User "{USER}" cannot get resource {refused}.', limited_to)
    assert advice.splitlines()[-1].strip() == f"rk.Permission({arguments})"


def test_the_refusal_of_an_impersonated_user_keeps_its_words():
    said = 'User "tenant" cannot get resource "pods" in API group "" at the cluster scope.'
    assert with_way_out(said, []) == said
