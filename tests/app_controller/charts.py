"""Small charts, and the Jobs in them, which no controller runs here."""

import reconcilekit as rk
from tests.app_controller.tenants import files, manifest
from tests.support.waiting import eventually

CHART = "apiVersion: v2\nname: shop\nversion: 1.0.0\n"
Job = rk.Untyped.of("batch/v1", "Job")


def template(name, *, hook=None, **data):
    lines = ["apiVersion: v1", "kind: ConfigMap", "metadata:", f"  name: {name}"]
    lines += [f"  annotations: {{helm.sh/hook: {hook}}}"] if hook else []
    lines += ["data:", *(f"  {key}: {{{{ {value} | quote }}}}" for key, value in data.items())]
    return "\n".join(lines)


def chart(text, **more):
    return files({"Chart.yaml": CHART, "templates/out.yaml": text, **more})


def job(name, image="work", **spec):
    pod = {"restartPolicy": "Never", "containers": [{"name": "work", "image": image}]}
    return manifest("batch/v1", "Job", name, spec={"template": {"spec": pod}, **spec})


def annotated(obj, **annotations):
    """Each keyword is one of helm's annotations, such as hook_weight."""
    given = {f"helm.sh/{name.replace('_', '-')}": text for name, text in annotations.items()}
    return obj | {"metadata": obj["metadata"] | {"annotations": given}}


async def find_job(tenant, name):
    return await tenant.client.get_or_none(Job, name, namespace=tenant.name)


async def running_job(tenant, name):
    async def find():
        found = await find_job(tenant, name)
        return found and not found["status"] and found

    return await eventually(find)


async def end_job(tenant, name, *, fails=False):
    """Waits for a Job that has not ended, and ends it."""
    live, now = await running_job(tenant, name), "2026-01-01T00:00:00Z"
    types = ("FailureTarget", "Failed") if fails else ("SuccessCriteriaMet", "Complete")
    status = {"failed": 1} if fails else {"succeeded": 1, "completionTime": now}
    conditions = [{"type": one, "status": "True"} for one in types]
    return await tenant.client.patch_status(
        live, status | {"startTime": now, "conditions": conditions}
    )
