"""An App knows its objects by what earlier releases left on them, so these texts are fixed.

They need no version: a digest that does not match costs one more apply. The hashes are from
`printf %s TEXT | sha256sum`.
"""

import hashlib

import pytest

import reconcilekit as rk
from examples.app_controller.deploy import marks
from examples.app_controller.deploy.target import Target
from examples.app_controller.repositories import RepositoryReconciler
from examples.app_controller.resources import Item
from tests.app_controller.charts import CHART, annotated, chart, find_job, job
from tests.app_controller.tenants import ConfigMap, config_map, inline, text_of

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


@pytest.mark.usefixtures("helm")
async def test_a_revision_is_stored_in_format_1_and_a_later_format_is_left_alone(tenant, operate):
    """If the digest were made in another way, each chart would run its upgrade hooks."""

    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    await tenant.may("jobs", group="batch")
    text = text_of(annotated(job("first"), hook="pre-install"))
    inputs = (
        f'[[{{"a": 1}}, {{"name": "app", "path": ""}}, "{tenant.name}"], '
        f'{{"Chart.yaml": "{sha256(CHART)}", "templates/out.yaml": "{sha256(text)}"}}]'
    )
    async with operate():
        app = await tenant.submit(chart(text), helmTemplate={}, values={"a": 1})
        app = await tenant.reaches("Reconciling", app)
        hook = await find_job(tenant, "first")
        run = {"state": "Running", "uid": hook["metadata"]["uid"]}
        assert rk.to_dict(app.status.revision) == {
            "v": 1,
            "number": 1,
            "digest": sha256(inputs)[:20],
            "phase": "PreHooks",
            "hooks": {f"pre-install Job {tenant.name}/first": run},
        }
        await tenant.client.patch_status(app, {"revision": {"v": 2}})
        await tenant.reaches("NewerFormat", app)


async def test_the_digest_of_a_secrets_values_is_salted(tenant, operate):
    await tenant.put_secret("values", text="password: hunter2")
    source, spec = inline(config_map("one")), {"valuesFrom": [{"secretRef": {"name": "values"}}]}
    async with operate():
        first = await tenant.deploy(source, **spec)
        await tenant.remove()
        second = await tenant.deploy(source, **spec)
    assert first.status.revision.digest != second.status.revision.digest
