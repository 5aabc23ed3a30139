"""Gives a service account exactly the permissions that a test names."""

import json

from tests.support.waiting import eventually

READ = ["get", "list", "watch"]


def rule(group, resources, verbs):
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs}


async def grant(client, account, rules, *, namespace=None):
    """`account` is a `(namespace, name)`. Without `namespace`, the grant is cluster-wide."""
    scope = "Role" if namespace else "ClusterRole"
    group = "rbac.authorization.k8s.io"
    name = "-".join([*account, f"{hash(json.dumps(rules)) % 10**6}"])
    head = {"apiVersion": f"{group}/v1", "metadata": {"name": name, "namespace": namespace}}
    subject = {"kind": "ServiceAccount", "namespace": account[0], "name": account[1]}
    reference = {"apiGroup": group, "kind": scope, "name": name}
    await client.apply(head | {"kind": scope, "rules": rules})
    await client.apply(
        head | {"kind": f"{scope}Binding", "subjects": [subject], "roleRef": reference}
    )
    await wait_granted(client, account, rules[0], namespace)


async def wait_granted(client, account, rule, namespace):
    """The authorizer learns of a role through a watch."""
    await eventually(lambda: _is_allowed(client, account, rule, namespace))


def kubeconfig_of(control_plane, account):
    return control_plane.kubeconfig_for(_user(account))


def _user(account):
    return "system:serviceaccount:{}:{}".format(*account)


async def _is_allowed(client, account, rule, namespace):
    resource, _, subresource = rule["resources"][0].partition("/")
    attributes = {"verb": rule["verbs"][0], "group": rule["apiGroups"][0], "namespace": namespace}
    attributes |= {"resource": resource, "subresource": subresource}
    attributes["name"] = rule.get("resourceNames", [""])[0]
    review = {"spec": {"user": _user(account), "resourceAttributes": attributes}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    reply = await client._rest.connection.request("POST", path, body=json.dumps(review).encode())
    return json.loads(reply)["status"]["allowed"]
