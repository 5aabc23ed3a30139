"""A CRD as another project would ship it, with a field that our classes do not know."""


def foreign_crd(group, *, kind="Certificate", plural="certificates"):
    text = {"type": "string"}
    spec = {"type": "object", "properties": {"secretName": text, "issuer": text}}
    status = {"type": "object", "properties": {"note": text}}
    schema = {"type": "object", "properties": {"spec": spec, "status": status}}
    version = {"name": "v1", "served": True, "storage": True, "subresources": {"status": {}}}
    approval = {"api-approved.kubernetes.io": "https://example.com/approval"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": approval if group.endswith(".k8s.io") else {},
        },
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
        },
    }
