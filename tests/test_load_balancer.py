import contextlib

from kubernetes_asyncio.client import V1Service

import reconcilekit as rk
from examples.load_balancer import BALANCER_LABEL, Cloud, LoadBalancers


async def test_each_process_serves_one_balancer(rk_run, client, namespace):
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
    cloud, operators = Cloud(seconds_per_update=0.01), []
    async with contextlib.AsyncExitStack() as stack:
        for balancer in ("blue", "green"):
            manager = rk.Manager(selector={BALANCER_LABEL: balancer})
            manager.add(LoadBalancers(cloud))
            operators.append(await stack.enter_async_context(rk_run(manager)))
            await operators[-1].settle(allow_failures=balancer == "blue")

        assert cloud.updates == {"blue": 1, "green": 1}
        served = {name: [f"{name}.{namespace}.lb.example.com"] for name in ("shop", "blog", "mail")}
        assert await hostnames() == served | {"dns": [], "inner": []}
        assert [key.name for _, key in operators[0].manager.failures()] == ["dns"]

        await client.delete(shop)
        await client.patch(blog, {"metadata": {"labels": {BALANCER_LABEL: "green"}}})
        for operator in operators:
            await operator.settle(allow_failures=True)

    assert frontends() == {"blue": [], "green": ["blog", "mail"]}
    del served["shop"]
    assert await hostnames() == served | {"dns": [], "inner": []}
