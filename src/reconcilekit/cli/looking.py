"""The commands that look inside a running operator."""

import json
import sys
from typing import Any

import click
import msgspec

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.debug.reports import Explanation, describe

_http = click.option(
    "--http",
    "address",
    envvar="RECONCILEKIT_HTTP",
    default="127.0.0.1:8080",
    show_default=True,
    metavar="HOST:PORT",
    help="Where the operator listens, or kubectl port-forward does.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")


@click.command()
@click.argument("subject", metavar="KIND/NAME")
@click.option("--namespace", "-n", default="default", show_default=True, metavar="NAME")
@_http
@_json
def why(subject: str, namespace: str, address: str, as_json: bool) -> None:
    """Say why an object is, or is not, being worked on."""
    from reconcilekit.cli.asking import ask

    kind, _, name = subject.partition("/")
    if not (kind and name):
        raise SetupError(f"{subject!r} is no KIND/NAME. Use, for example, website/blog.")
    query = {"kind": kind, "namespace": namespace, "name": name}
    explanations = ask(address, "why", list[Explanation], query)
    if as_json:
        _print_json(explanations)
    else:
        click.echo("\n".join(map(describe, explanations)), nl=False)


@click.command()
@_http
@_json
def top(address: str, as_json: bool) -> None:
    """Show lanes, tenants, passes, failures and shards: live on a terminal, else once."""
    from reconcilekit.cli.top import fetch, print_once, show_live

    if as_json:
        _print_json(fetch(address))
    elif sys.stdout.isatty():
        show_live(address)
    else:
        print_once(address)


@click.command()
@click.argument("group", required=False, envvar="RECONCILEKIT_SHARD_GROUP")
@click.option(
    "--lease-namespace",
    "-n",
    "namespace",
    envvar="RECONCILEKIT_LEASE_NAMESPACE",
    metavar="NAME",
    help="Default: the context's namespace.",
)
@click.option("--kubeconfig", envvar="RECONCILEKIT_KUBECONFIG", metavar="FILE")
@click.option("--context", envvar="RECONCILEKIT_CONTEXT", metavar="NAME")
@_json
def shards(as_json: bool, **where: Any) -> None:
    """Show the members of a shard group, or of all in a namespace, as their Leases tell."""
    from reconcilekit.cli.shards import print_groups, read_groups

    groups = read_groups(**where)
    if as_json:
        _print_json(groups)
    else:
        print_groups(groups)


def _print_json(report: object) -> None:
    # As ASCII, because JSON lets the C1 controls through, and a terminal may obey those.
    click.echo(json.dumps(msgspec.to_builtins(report), indent=2))
