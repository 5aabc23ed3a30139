"""The flags that several commands share. Most set the field of `Settings` of their name."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from reconcilekit.runtime.settings import DEBUG_ACCESS, MODES
from reconcilekit.telemetry.logs import LEVELS

Command = Callable[..., Any]

_one_of = functools.partial(click.Choice, case_sensitive=False)


def _together(*flags: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several flags, which `--help` lists in the order given."""
    return lambda command: functools.reduce(lambda made, flag: flag(made), flags[::-1], command)


# For `run`, `dev` and `manifests`.
manager_flags = _together(
    click.option(
        "--mode",
        type=_one_of(MODES),
        help="Run every controller (default), or only those of cluster-scoped or of "
        "namespaced kinds.",
    ),
    click.option(
        "--namespace",
        "-n",
        "namespaces",
        multiple=True,
        metavar="NAME",
        callback=lambda _ctx, _param, names: names or None,
        help="Watch only this namespace. Repeatable. Default: all.",
    ),
    click.option(
        "--namespace-selector",
        metavar="SELECTOR",
        help="Watch only the namespaces with these labels, as they come and go.",
    ),
    click.option(
        "--selector",
        "-l",
        metavar="SELECTOR",
        help="Reconcile only objects with these labels, such as 'tier=web,env!=test'.",
    ),
    click.option(
        "--http", metavar="HOST:PORT", help="Serve probes, metrics, `why` and `top` there."
    ),
    click.option(
        "--debug-access",
        type=_one_of(DEBUG_ACCESS),
        help="Who may ask `why` and `top`, which show tenants' names. Default: loopback.",
    ),
    click.option("--log-level", type=_one_of(LEVELS), help="Default: info."),
)


# For `run`.
webhook_flags = _together(
    click.option(
        "--webhook-address", metavar="HOST:PORT", help="Serve webhooks there. Default: :9443."
    ),
    click.option(
        "--webhook-cert-dir", metavar="FOLDER", help="Serve them with its tls.crt and tls.key."
    ),
    click.option(
        "--webhook-service",
        metavar="NAMESPACE/NAME",
        help="Or make certificates for this Service, and share them in a Secret.",
    ),
)


# For `run` and `manifests`.
metrics_flag = click.option(
    "--metrics-address",
    metavar="HOST:PORT",
    help="Serve /metrics only there, over TLS, to callers whom the cluster's RBAC allows.",
)

# For `run`.
metrics_flags = _together(
    metrics_flag,
    click.option(
        "--metrics-cert-dir",
        metavar="FOLDER",
        help="Serve them with its tls.crt and tls.key. Default: a self-signed certificate.",
    ),
)


# For `run` and `manifests`.
coordination_flags = _together(
    click.option("--leader-election", metavar="NAME", help="Work only while holding this Lease."),
    click.option(
        "--shard-group", metavar="NAME", help="Share the work with this group's replicas."
    ),
    click.option(
        "--lease-namespace",
        metavar="NAME",
        help="Where the Leases are kept. Default: the pod's namespace, or the context's.",
    ),
    click.option(
        "--lease-duration",
        type=int,
        metavar="SECONDS",
        help="How long a silent replica keeps its work. Default: 15.",
    ),
)


# For `manifests`. These set the fields of its `Options`, not of `Settings`.
shipping_flags = _together(
    click.option(
        "--chart",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="FOLDER",
        help="Write a Helm chart there instead. Your edits to an earlier one are kept.",
    ),
    click.option(
        "--own-namespace", is_flag=True, help="Watch the namespace that it is installed in."
    ),
    click.option("--service-monitor", is_flag=True, help="Add a ServiceMonitor and its Service."),
    click.option("--alerts", is_flag=True, help="Add the alerts, as a PrometheusRule."),
    click.option(
        "--monitoring-label",
        "monitoring_labels",
        multiple=True,
        metavar="KEY=VALUE",
        help="A label that your Prometheus selects those two by. Repeatable.",
    ),
    click.option("--disruption-budget", is_flag=True, help="Add a PodDisruptionBudget."),
    click.option(
        "--metrics-certificate",
        metavar="NAME",
        help="A Secret with the certificate for --metrics-address. Default: a self-signed one.",
    ),
)
