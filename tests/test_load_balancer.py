import contextlib

from kubernetes_asyncio.client import V1Service

import reconcilekit as rk
from examples.load_balancer import BALANCER_LABEL, Cloud, LoadBalancers
from tests.support.gadgets import running


async def test_each_process_serves_one_balancer(control_plane, client, namespace):
    async def create(name, balancer, *, protocol="TCP", kind="LoadBalancer"):
        metadata = {"name": name, "namespace": namespace, "labels": {BALANCER_LABEL: balancer}}
        spec = {"type": kind, "ports": [{"port": 80, "protocol": protocol}]}
        return await client.create(V1Service(metadata=metadata, spec=spec))

    async def hostnames():
        services = await client.list(V1Service, namespace=namespace)
        return {
            one.metadata.name: [at.hostname for at in one.status.load_balancer.ingress or ()]
            for one in services
        }

    def frontends():
        return {name: [at.split(".")[0] for at in rules] for name, rules in cloud.rules.items()}

    shop, blog = await create("shop", "blue"), await create("blog", "blue")
    await create("dns", "blue", protocol="UDP")
    await create("inner", "blue", kind="ClusterIP")
    await create("mail", "green")
    cloud, managers = Cloud(seconds_per_update=0.01), []
    async with contextlib.AsyncExitStack() as stack:
        for balancer in ("blue", "green"):
            manager = rk.Manager(
                kubeconfig=control_plane.kubeconfig,
                namespaces=[namespace],
                selector={BALANCER_LABEL: balancer},
            )
            manager.add(LoadBalancers(cloud))
            managers.append(await stack.enter_async_context(running(manager)))
            await manager.wait_settled()

        assert cloud.updates == {"blue": 1, "green": 1}
        served = {name: [f"{name}.{namespace}.lb.example.com"] for name in ("shop", "blog", "mail")}
        assert await hostnames() == served | {"dns": [], "inner": []}
        assert [key.name for _, key in managers[0].failures()] == ["dns"]

        await client.delete(shop)
        await client.patch(blog, {"metadata": {"labels": {BALANCER_LABEL: "green"}}})
        for manager in managers:
            await manager.wait_settled()

    assert frontends() == {"blue": [], "green": ["blog", "mail"]}
    del served["shop"]
    assert await hostnames() == served | {"dns": [], "inner": []}
