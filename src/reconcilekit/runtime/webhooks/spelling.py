"""What a webhook can declare, for the warning of a misspelt name."""

from types import FunctionType

from reconcilekit.model.selector import Selector
from reconcilekit.runtime.reconciler.permissions import Permission
from reconcilekit.runtime.reconciler.spelling import (
    Vocabulary,
    is_a,
    is_kind_or_watch,
    one_or_more,
)
from reconcilekit.runtime.webhooks.base import Webhook

OF_WEBHOOKS = Vocabulary(
    (Webhook,),
    {
        "name": is_a(str),
        "operations": one_or_more(lambda one: str(one).upper() in ("CREATE", "UPDATE", "DELETE")),
        "selector": is_a(str, dict, Selector),
        "namespace_selector": is_a(str, dict, Selector),
        "failure_policy": is_a(str),
        "timeout": is_a(int, float),
        "side_effects": is_a(bool, str),
        "caches": one_or_more(is_kind_or_watch),
        "permissions": one_or_more(is_a(Permission)),
        "mutate": is_a(FunctionType),
        "validate": is_a(FunctionType),
    },
    # Those of kubebuilder, and of a webhook configuration.
    elsewhere={
        "default": "mutate",
        "validate_create": "validate",
        "validate_update": "validate",
        "validate_delete": "validate",
        "verbs": "operations",
        "object_selector": "selector",
        "timeout_seconds": "timeout",
    },
)
