import pytest

import reconcilekit as rk
from reconcilekit.runtime.manager import spec_of
from reconcilekit.runtime.settings import Settings, address_of, from_environment


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "tenant"}, "no mode. Use normal, cluster, namespace"),
        ({"lease_duration": 1}, "whole number of seconds from 2"),
        ({"lease_duration": 2.5}, "whole number of seconds"),
        ({"leader_election": "Not_A_Name"}, "cannot be named"),
        ({"leader_election": True}, "cannot be named"),
        ({"leader_election": "a", "sharding": rk.Sharding(group="b")}, "Choose one"),
        ({"sharding": "group"}, r"Manager\(sharding=\)"),
        ({"identity": "two\nlines"}, "cannot be an identity"),
        ({"lease_namespace": "a/b"}, "cannot be a namespace"),
        ({"namespace_selector": "a in (b"}, "selector"),
        *[({"http": bad}, "no HOST:PORT") for bad in ("8080", "http://a:1", "a:b", ":99999", 80)],
    ],
)
def test_a_setting_that_cannot_work_is_refused_at_once(options, message):
    with pytest.raises(rk.SetupError, match=message):
        rk.Manager(**options)


def test_an_address_may_leave_the_host_out():
    addresses = [address_of(text) for text in (":8080", "127.0.0.1:0", "[::1]:80")]
    assert addresses == [(None, 8080), ("127.0.0.1", 0), ("::1", 80)]


def test_every_setting_of_a_deployment_is_a_variable():
    given = {
        "MODE": "Namespace",
        "NAMESPACE_SELECTOR": "a=b",
        "SHARD_GROUP": "apps",
        "IDENTITY": "pod-0",
        "LEASE_NAMESPACE": "system",
        "LEASE_DURATION": "30",
        "HTTP": ":8080",
    }
    assert from_environment({f"RECONCILEKIT_{name}": given[name] for name in given}) == Settings(
        mode="namespace",
        namespace_selector="a=b",
        shard_group="apps",
        identity="pod-0",
        lease_namespace="system",
        lease_duration=30,
        http=":8080",
    )
    with pytest.raises(rk.SetupError, match=r"RECONCILEKIT_LEASE_DURATION: .*'15s'"):
        from_environment({"RECONCILEKIT_LEASE_DURATION": "15s"})


def test_a_flag_can_change_the_shard_group_or_replace_sharding():
    manager = rk.Manager(sharding=rk.Sharding(group="code", by=rk.by_object))

    def sharding_with(**flags):
        return spec_of(manager).sharding_for(Settings(**flags).over(spec_of(manager).settings))

    assert sharding_with(shard_group="flag") == rk.Sharding(group="flag", by=rk.by_object)
    assert sharding_with(leader_election="flag") is None
    assert sharding_with(shard_group="") is None
