"""Reads YAML, and says where it is broken."""

from typing import Any

import yaml

from reconcilekit.model.errors import SetupError


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """Leaves dates and a bare `=` as the text that they are to Kubernetes.

    libyaml's parser takes tabs where kubectl does. Its composer would crash on deep nesting.
    """

    def __init__(self, data: bytes | str) -> None:
        yaml.CSafeLoader.__init__(self, data)
        yaml.composer.Composer.__init__(self)


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def load_documents(data: bytes | str, *, source: str) -> list[Any]:
    """The documents in `data` that are not empty. `source` names it in errors."""
    try:
        return [doc for doc in yaml.load_all(data, _Loader) if doc is not None]
    except yaml.MarkedYAMLError as error:
        # Not str(error): that quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SetupError(
            f"{source}{line}: broken YAML: {error.problem}. Check the indentation and quotes there."
        ) from None
    except RecursionError:
        raise SetupError(f"{source}: the YAML is nested too deeply. Flatten it.") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(
            f"{source}: not YAML text at byte {error.position}: {error.reason}. Save it as UTF-8."
        ) from None
