"""Versions, hosts and settings: the decisions that need no cluster."""

import itertools

import pytest

import reconcilekit as rk
from examples.app_controller.hosts import Hosts
from examples.app_controller.problems import Problem
from examples.app_controller.resources import seconds_in
from examples.app_controller.settings import Settings
from examples.app_controller.versions import choose_chart_version, parse_range, parse_version


def test_versions_sort_by_precedence():
    texts = (
        "0.9.0 1.0.0-2 1.0.0-10 1.0.0-a 1.0.0-a.9 1.0.0-a.10 1.0.0-a.b 1.0.0 v1.9.0 1.10.0 1.10.0+x"
    )
    texts += " 1.10.0+x.9 1.10.0+x.10 1.10.1-a+z"
    for lower, higher in itertools.pairwise(texts.split()):
        assert parse_version(lower) < parse_version(higher)


@pytest.mark.parametrize(
    ("constraints", "inside", "outside"),
    [
        ("1.2.3", "1.2.3 v1.2.3+build", "1.2.4 1.2.3-rc.1"),
        ("1.2.3+b.2", "1.2.3+b.2", "1.2.3 1.2.3+b.1"),
        (">1.2.3+b.2", "1.2.3+b.10 1.2.4", "1.2.3 1.2.3+b.2"),
        ("", "0.0.1 9.0.0", ""),
        ("1.x", "1.0.0 1.9.9", "0.9.0 2.0.0"),
        (">= 1.2, < 2.0.0", "1.2.0 1.10.0", "1.1.9 2.0.0 2.0.0-rc.1"),
        (">1.2 <=1.4", "1.3.0 1.4.9", "1.2.9 1.5.0"),
        ("^1.2.3", "1.2.3 1.9.0", "1.2.2 2.0.0 2.0.0-rc.1"),
        ("^0.2.3", "0.2.9", "0.3.0"),
        ("^0.0.3", "0.0.3", "0.0.4"),
        ("~1.2.3", "1.2.9", "1.2.2 1.3.0"),
        ("~1", "1.9.0", "2.0.0"),
        (">=1.0.0-rc.2", "1.0.0-rc.10 1.0.0", "1.0.0-rc.1"),
        ("1.x !=1.1.0 || 3.*", "1.0.0 3.1.0", "1.1.0 2.0.0"),
    ],
)
def test_a_range_holds_what_it_says(constraints, inside, outside):
    holds = parse_range(constraints)
    texts = f"{inside} {outside}".split()
    assert [text for text in texts if holds(parse_version(text))] == inside.split()


@pytest.mark.parametrize("constraints", ["latest", "1.x.3", "=>1", "1 - 2", "1 ||", "1.2.3.4"])
def test_a_range_that_is_unclear_is_refused(constraints):
    with pytest.raises(Problem, match="not a version constraint"):
        parse_range(constraints)


HOSTS = Hosts("git.example.com, *.example.org:8443 http://[::1]:8080")


@pytest.mark.parametrize(
    "url", ["https://GIT.example.com:443/a", "https://a.b.example.org:8443", "http://[::1]:8080/a"]
)
def test_an_allowed_host_is_let_through(url):
    assert HOSTS.check(url)


@pytest.mark.parametrize(
    "url",
    [
        "http://git.example.com",
        "https://git.example.com:444",
        "https://git.example.com.invalid",
        "https://a.git.example.com",
        "https://example.org:8443",
        "https://badexample.org:8443",
        "https://git.example.com@other.invalid",
        "https://git.example.com\\@other.invalid",
        "https://other.invalid\\.example.org:8443",
        "https://other.invalid%2f.example.org:8443",
        "https://other.invalid#.example.org:8443",
        "https://:hunter2@git.example.com",
        "https://git.example.com:hunter2",
        "ssh://git.example.com",
        "git@git.example.com:a",
    ],
)
def test_any_other_url_is_refused(url):
    with pytest.raises(Problem) as problem:
        HOSTS.check(url)
    assert "hunter2" not in str(problem.value)


def test_settings_come_from_variables():
    variables = {"APP_CONTROLLER_WORKERS": "3", "APP_CONTROLLER_CLUSTER_HOSTS": "example.com"}
    settings = Settings.from_environment(variables)
    assert settings.workers == 3
    assert settings.cluster_hosts.check("https://example.com")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("WORKERS", "1.5"),
        ("ENTRIES", "0"),
        ("RUN_SECONDS", "nan"),
        ("SOURCE_HOSTS", "*"),
        ("SOURCE_HOSTS", "example.com/only/here"),
    ],
)
def test_a_bad_setting_stops_the_start(name, text):
    with pytest.raises(rk.SetupError) as error:
        Settings.from_environment({f"APP_CONTROLLER_{name}": text})
    assert repr(text) in str(error.value)


def test_a_misspelt_setting_stops_the_start_but_a_services_variables_do_not():
    with pytest.raises(rk.SetupError, match="Rename it to APP_CONTROLLER_SOURCE_HOSTS"):
        Settings.from_environment({"APP_CONTROLLER_SOURCE_HOST": "example.com"})
    links = ["PORT", "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_8080_TCP"]
    assert Settings.from_environment({f"APP_CONTROLLER_{name}": "1" for name in links})


def test_a_duration_adds_up_its_parts():
    assert seconds_in("1h2m3s") == 3723


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        ("*", "v2.0.0"),
        ("1.x.x", "1.4.0+10"),
        ("1.0.0 - 1.3", "1.2.0"),
        (">=2.0.0-0", "3.0.0-rc.1"),
        ("1.4.0+9", "1.4.0+9"),
        ("odd", "odd"),
        ("4", None),
    ],
)
def test_a_charts_version_is_chosen_as_by_helm(wanted, chosen):
    offered = ["1.2.0", "1.4.0+10", "1.4.0+9", "v2.0.0", "3.0.0-rc.1", "odd"]
    assert choose_chart_version(wanted, offered) == chosen
