"""An App knows its objects by what earlier releases left on them, so these texts are fixed.

They need no version: a digest that does not match costs one more apply. The hashes are from
`printf %s TEXT | sha256sum`.
"""

import reconcilekit as rk
from examples.app_controller.deploy import marks
from examples.app_controller.deploy.target import Target
from examples.app_controller.repositories import RepositoryReconciler
from examples.app_controller.resources import Item
from tests.app_controller.tenants import ConfigMap, config_map, inline

FINALIZER = "apps.reconcilekit.example.com/delete"
ITEM = Item(
    api_version="v1",
    kind="ConfigMap",
    name="web",
    namespace="shop",
    uid="u-1",
    fields="ff41157e56acc2113dbf",
)
DEPLOYED = {
    "metadata": {
        "uid": "u-1",
        "annotations": {
            "apps.reconcilekit.example.com/owner": "App shop/web",
            "apps.reconcilekit.example.com/digest": "c93e99d74ca9ccb8901f",
        },
        "managedFields": [
            {
                "manager": "app-5f542d1415c26e68c5d0",
                "operation": "Apply",
                "fieldsV1": {"f:data": {"f:a": {}}},
            }
        ],
    },
}


def test_what_an_earlier_release_deployed_is_ours_and_up_to_date():
    target = Target(client=None, owner="App shop/web")
    manifest = marks.marked(config_map("web", a="1"), ITEM, target)

    assert manifest["metadata"]["annotations"] == DEPLOYED["metadata"]["annotations"]
    assert marks.may_delete(ITEM, DEPLOYED, target)
    assert marks.is_up_to_date(ITEM, manifest, DEPLOYED, target)


async def test_what_a_deploy_leaves_on_the_app_and_its_object(tenant, operate):
    async with operate():
        await tenant.deploy(inline(config_map("web")))
    kind = rk.Untyped.of("apps.reconcilekit.example.com/v1", "App")
    app = await tenant.client.get(kind, "app", namespace=tenant.name)
    deployed = (await tenant.client.get(ConfigMap, "web", namespace=tenant.name))["metadata"]

    assert app["metadata"]["finalizers"] == [FINALIZER] == [RepositoryReconciler.finalizer]
    [item] = app["status"]["inventory"]
    assert item.keys() == {"apiVersion", "kind", "name", "namespace", "uid", "fields"}
    assert (
        deployed["annotations"]["apps.reconcilekit.example.com/owner"] == f"App {tenant.name}/app"
    )
