"""What an App shows of its revisions, and how it gets through a source's outage."""

from hypothesis import given
from hypothesis import strategies as st

import reconcilekit as rk
from examples.app_controller.cache import Entry, Packed, RevisionCache
from examples.app_controller.problems import Problem
from tests.app_controller.tenants import ConfigMap, config_map, inline, text_of
from tests.support.waiting import eventually


async def test_a_deploy_shows_its_revision_and_the_annotation_asks_for_a_sync(
    tenant, operate, server
):
    def commit(version):
        return server.commit({"page.yaml": text_of(config_map("page", v=version))})

    async with operate():
        app = await tenant.deploy(commit("1"))
        assert rk.to_dict(app.status.deployed) == {
            "number": 1,
            "source": f"git {server.git('rev-parse', 'HEAD')}",
        }
        commit("2")
        app = await tenant.sync()
        assert await tenant.data("page") == {"v": "2"}
        await tenant.event("Deployed", f"Revision 2, from git {server.git('rev-parse', 'HEAD')}")

        commit("2")
        app = await tenant.sync()
    assert rk.to_dict(app.status.deployed) == {
        "number": 2,
        "source": f"git {server.git('rev-parse', 'HEAD')}",
    }


async def test_drift_is_repaired_while_the_source_is_down_or_broken(
    client, tenant, operate, server
):
    url = server.serve("/page.yaml", text_of(config_map("page", v="1")).encode())
    async with operate():
        app = await tenant.deploy({"http": {"url": url}}, syncPeriod="0s")
        for reason, reply in (("FetchFailed", {"status": 503}), ("InvalidYAML", {"body": b"a: ["})):
            server.serve("/page.yaml", **reply)
            await tenant.reaches(reason, app)
            await client.delete(ConfigMap, "page", namespace=tenant.name)
            await tenant.sees("page", v="1")

        server.serve("/page.yaml", text_of(config_map("page", v="2")).encode())
        await tenant.reaches("ReconcileSucceeded", app)
    assert await tenant.data("page") == {"v": "2"}


async def test_a_retry_does_not_fetch_again(tenant, operate, server):
    async with operate() as manager:
        for reason, text in (("DeployFailed", text_of(config_map("Bad"))), ("InvalidYAML", "a: [")):
            url = server.serve(f"/{reason}", text.encode())
            await tenant.refused(reason, {"http": {"url": url}}, name=reason.lower())

        def passes():
            samples = (s for family in manager.registry.collect() for s in family.samples)
            return sum(
                s.value for s in samples if s.name == "controller_runtime_reconcile_errors_total"
            )

        await eventually(lambda: passes() >= 7)
    assert len(server.requests) == 2


async def test_a_metric_counts_apps_by_state(tenant, operate):
    async with operate() as manager:

        def counts():
            value = manager.registry.get_sample_value
            states = "ready", "failed", "paused", "progressing", "deleting"
            return [value("app_controller_apps", {"state": state}) for state in states]

        await tenant.deploy(inline(config_map("one")), name="one")
        await tenant.deploy(inline(config_map("two")), name="two")
        await tenant.refused("EmptyRender", inline())
        assert counts() == [2, 1, 0, 0, 0]

        await tenant.refused("Paused", inline(), paused=True)
        await tenant.remove("two")
        await eventually(lambda: counts() == [1, 0, 1, 0, 0])


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.binary(max_size=400))))
def test_the_cache_keeps_to_its_limit_and_a_large_tenant_pushes_out_no_small_one(puts):
    cache, small = RevisionCache(300), rk.Key("small", "app")
    cache.put(small, Entry("uid", rendered=Packed("kept")))
    for name, data in puts:
        cache.put(rk.Key("large", name), Entry("uid", rendered=Packed(data)))
        keys = [small, *(rk.Key("large", name) for name in "abcdef")]
        assert sum(cache.get(key, "uid").size for key in keys) <= 300
    assert cache.get(small, "uid").rendered.open() == "kept"
    assert cache.get(small, "a successor's").rendered is None


def test_a_long_error_keeps_its_start_and_its_end():
    message = str(Problem("Reason", f"the place: {'é' * 5000}: the cause"))
    assert message.startswith("the place: ")
    assert message.endswith(": the cause")
    assert len(message.encode()) <= 2000
