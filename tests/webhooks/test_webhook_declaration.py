"""A webhook that cannot work is refused when it is added."""

import subprocess
import sys

import pytest
from structlog.testing import capture_logs

import reconcilekit as rk
from reconcilekit.runtime.settings import from_environment
from tests.support.reviews import Vault, allow, manager_with, webhook


async def takes_too_few(obj):
    pass


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"validate": lambda obj, request: None}, "Write: async def validate"),
        ({"mutate": takes_too_few}, "Write: async def mutate"),
        ({"name": "Has/Slash"}, "lower-case letters"),
        ({"operations": "CREATE"}, "needs its comma"),
        ({"operations": ()}, "Choose from"),
        ({"operations": ("PATCH",)}, "Choose from"),
        ({"operations": ("DELETE",), "mutate": allow}, "would never be called"),
        ({"failure_policy": "ignore"}, "'Fail' or 'Ignore'"),
        ({"timeout": 31}, "from 1 to 30"),
        ({"timeout": 0.5}, "from 1 to 30"),
        ({"selector": "size>3"}, "cannot select with < or >"),
        ({"caches": (int,)}, "not a kind of Kubernetes object"),
        ({"permissions": ("get",)}, "tuple of Permission"),
    ],
)
def test_a_bad_declaration_names_the_way_out(members, words):
    with pytest.raises(rk.SetupError, match=words):
        manager_with(webhook(**{"validate": allow} | members))


@pytest.mark.parametrize(
    ("webhooks", "words"),
    [
        ([webhook()], "reviews nothing"),
        ([type(webhook(validate=allow))], "Pass an instance"),
        ([rk.Webhook()], "does not say what it reviews"),
        ([webhook(mutate=allow, operations=("CREATE", "DELETE"))], "cannot be mutated"),
        ([webhook(validate=allow), webhook(mutate=allow)], "Two webhooks are named 'vault'"),
    ],
)
def test_what_is_no_webhook_of_its_own_is_refused(webhooks, words):
    with pytest.raises(rk.SetupError, match=words):
        manager_with(*webhooks)


@pytest.mark.parametrize(
    ("setting", "words"),
    [("webhook_address", "no HOST:PORT"), ("webhook_service", "NAMESPACE/NAME")],
)
def test_a_bad_setting_is_refused_in_code_and_in_a_variable(setting, words):
    with pytest.raises(rk.SetupError, match=words):
        rk.Manager(**{setting: "9443"})
    variable = f"RECONCILEKIT_{setting.upper()}"
    with pytest.raises(rk.SetupError, match=f"{variable}: .*{words}"):
        from_environment({variable: "9443"})


async def method(self, obj, request):
    pass


async def delegating(self, obj, request):
    await self.validate_create(obj, request)


@pytest.mark.parametrize(
    ("members", "meant"),
    [
        ({"operation": "DELETE"}, "operations"),
        ({"verbs": ["create"]}, "operations"),
        ({"selectors": "a=b"}, "selector"),
        ({"namespaceSelector": {"a": "b"}}, "namespace_selector"),
        ({"failurePolicy": "Ignore"}, "failure_policy"),
        ({"timeout_seconds": 3}, "timeout"),
        ({"cache": (Vault,)}, "caches"),
        ({"mutates": method}, "mutate"),
        ({"default": method}, "mutate"),
        ({"validate_delete": method}, "validate"),
        ({"validate_create": method, "validate": delegating}, None),
        ({"default": "eu", "cache": {}, "operator": "me", "_verbs": ["create"]}, None),
    ],
)
def test_a_misspelt_declaration_is_named_with_the_likely_word(members, meant):
    class Plain(rk.Webhook[Vault]):
        validate = method

    with capture_logs() as logs:
        manager_with(type("Mine", (Plain,), members)())
    assert [one["hint"].split("`")[1] for one in logs] == ([meant] if meant else [])


def test_an_operator_without_webhooks_imports_only_their_base_classes():
    code = "import sys, reconcilekit as rk; rk.Manager(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [one for one in modules if ".webhooks." in one] == ["reconcilekit.runtime.webhooks.base"]
