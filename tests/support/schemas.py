"""CRDs around any schema, objects that fill one, and modules from `reconcilekit import`."""

import importlib.util
import json
import sys

from click.testing import CliRunner

from reconcilekit.cli import main

FREE = "x-kubernetes-preserve-unknown-fields"
EMBEDDED = "x-kubernetes-embedded-resource"
INT_OR_STRING = "x-kubernetes-int-or-string"
TEXT = {"type": "string"}
CONDITION = {
    "type": "object",
    "required": ["type", "status"],
    "properties": {
        **dict.fromkeys(("type", "status", "reason", "message"), TEXT),
        "lastTransitionTime": {"type": "string", "format": "date-time"},
        "observedGeneration": {"type": "integer"},
    },
}


def record(**properties):
    return {"type": "object", "properties": properties}


def crd_of(root, *, kind="Thing", plural="things", group="example.com", versions=("v1",)):
    """The first version is the storage version."""
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": "Namespaced",
            "versions": [
                {
                    "name": name,
                    "served": True,
                    "storage": name == versions[0],
                    "schema": {"openAPIV3Schema": root},
                    "subresources": {"status": {}},
                }
                for name in versions
            ],
        },
    }


def run_import(*args, stdin=None):
    text = stdin if isinstance(stdin, str | None) else json.dumps(stdin, ensure_ascii=False)
    return CliRunner().invoke(main, ["import", *map(str, args)], input=text, catch_exceptions=False)


def imported(path, *args, stdin=None):
    """Saves what the command prints, and imports it."""
    result = run_import(*args, stdin=stdin)
    assert result.exit_code == 0, result.stderr
    path.write_bytes(result.stdout_bytes)
    spec = importlib.util.spec_from_file_location(f"imported_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
