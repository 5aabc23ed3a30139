"""A tenant's side of the tests: its namespace, its Apps and what they deploy."""

import json
import uuid

import yaml

import reconcilekit as rk
from examples.app_controller.resources import GROUP, App
from reconcilekit.model.codec import codec_for
from tests.support.rbac import grant, rule
from tests.support.waiting import eventually

API_VERSION = f"{GROUP}/v1"
ConfigMap = rk.Untyped.of("v1", "ConfigMap")
Secret = rk.Untyped.of("v1", "Secret")
Namespace = rk.Untyped.of("v1", "Namespace")


def manifest(api_version, kind, name, *, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def config_map(name, *, namespace=None, **data):
    return manifest("v1", "ConfigMap", name, namespace=namespace, data=data)


def text_of(*manifests):
    return yaml.safe_dump_all(manifests)


def inline(*manifests):
    return files({"all.yaml": text_of(*manifests)})


def files(paths):
    return {"inline": {"paths": paths}}


async def things_crd(tenant, group):
    """A CRD, with the rights to deploy it, its Things and Namespaces."""
    await tenant.may("namespaces", within=None)
    await tenant.may("customresourcedefinitions", group="apiextensions.k8s.io", within=None)
    await tenant.may("things", group=group, within=None)
    schema = {"openAPIV3Schema": {"type": "object"}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": "Thing", "plural": "things"}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    return manifest(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"things.{group}", spec=spec
    )


async def reaches(client, obj, reason):
    """Waits until Ready has this reason for the object's newest generation, and returns it."""
    cls, last = type(obj), None

    async def check():
        nonlocal last
        now = await client.get(cls, obj.metadata.name, namespace=obj.metadata.namespace)
        last = rk.find_condition(now.status.conditions, "Ready")
        is_current = last and last.observed_generation == now.metadata.generation
        return is_current and last.reason == reason and now

    try:
        return await eventually(check, timeout=20)
    except AssertionError:
        raise AssertionError(f"wanted {reason}, but got {last}") from None


async def vanishes(client, cls, name, namespace=None):
    async def is_gone():
        return await client.get_or_none(cls, name, namespace=namespace) is None

    await eventually(is_gone)


class Tenant:
    def __init__(self, client, name):
        self.client = client
        self.name = name
        self.account = name, "deployer"

    @classmethod
    async def create(cls, client):
        tenant = cls(client, f"tenant-{uuid.uuid4().hex[:8]}")
        await client.create(manifest("v1", "Namespace", tenant.name))
        await tenant.may("configmaps secrets services")
        return tenant

    async def may(self, resources, *, group="", within=""):
        """`within` is by default its own namespace, and None for the whole cluster."""
        rules = [rule(group, resources, ["get", "create", "patch", "delete"])]
        namespace = self.name if within == "" else within
        await grant(self.client, self.account, rules, namespace=namespace)

    async def put(self, obj):
        return await self.client.apply(
            obj | {"metadata": obj["metadata"] | {"namespace": self.name}}
        )

    async def put_secret(self, name, **data):
        await self.put(manifest("v1", "Secret", name, stringData=data))

    async def submit(self, *fetch, name="app", **spec):
        """Creates or replaces an App."""
        spec |= {"fetch": list(fetch)} if fetch else {}
        spec |= {} if "cluster" in spec else {"serviceAccountName": "deployer"} | spec
        # From the reply: an edit can let a deleting App go before it could be read.
        stored = await self.put(manifest(API_VERSION, "App", name, spec=spec))
        return codec_for(App).decode(json.dumps(stored).encode())

    async def deploy(self, *fetch, **spec):
        return await self.reaches("ReconcileSucceeded", await self.submit(*fetch, **spec))

    async def refused(self, reason, *fetch, **spec):
        """Submits an App that must fail for this reason, and returns its message."""
        app = await self.reaches(reason, await self.submit(*fetch, **spec))
        return app.status.useful_error_message

    async def reaches(self, reason, app):
        return await reaches(self.client, app, reason)

    async def sync(self, name="app", reason="ReconcileSucceeded"):
        """Asks for a sync now, and waits until it has been done."""
        asked = uuid.uuid4().hex
        patch = {"metadata": {"annotations": {f"{GROUP}/sync": asked}}}
        app = await self.client.patch(App, name, patch, namespace=self.name)

        async def is_handled():
            now = await self.client.get(App, name, namespace=self.name)
            return now.status.last_handled_sync == asked

        await eventually(is_handled)
        return await self.reaches(reason, app)

    async def remove(self, name="app"):
        await self.client.delete(App, name, namespace=self.name)
        await vanishes(self.client, App, name, self.name)

    async def data(self, name):
        """A ConfigMap's data, or None if it is missing."""
        found = await self.client.get_or_none(ConfigMap, name, namespace=self.name)
        return found and found.get("data", {})

    async def sees(self, name, **data):
        async def has_it():
            return await self.data(name) == data

        await eventually(has_it)

    async def event(self, reason, text):
        async def find():
            found = await self.client.list(rk.Untyped.of("v1", "Event"), namespace=self.name)
            return [one for one in found if one["reason"] == reason and text in one["message"]]

        await eventually(find)

    async def all_that_it_is_told(self):
        """The statuses and Events of its Apps, once each failing App has an Event."""
        apps = await self.client.list(rk.Untyped.of(API_VERSION, "App"), namespace=self.name)
        failing = {app["metadata"]["name"] for app in apps if "usefulErrorMessage" in app["status"]}

        async def events():
            found = await self.client.list(rk.Untyped.of("v1", "Event"), namespace=self.name)
            return failing <= {event["involvedObject"]["name"] for event in found} and found

        return json.dumps([[app["status"] for app in apps], await eventually(events)])
