"""The commands that look inside a running operator: `why`, `top`, `shards` and `clusters`."""

import functools
import json
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import aiohttp
import anyio
import click
import msgspec
from yarl import URL

from reconcilekit.model.errors import SetupError
from reconcilekit.runtime.debug.reports import Explanation, FleetReport, Snapshot, describe
from reconcilekit.runtime.settings import address_of

_ADDRESS = "127.0.0.1:8080"
_http = click.option(
    "--http",
    "address",
    envvar="RECONCILEKIT_HTTP",
    default=_ADDRESS,
    show_default=True,
    metavar="HOST:PORT",
    help="Where the operator listens, or kubectl port-forward does.",
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, with times in seconds.")
T = TypeVar("T")

_TIMEOUT = aiohttp.ClientTimeout(total=10)


@click.command()
@click.argument("subject", metavar="KIND/NAME")
@click.option("--namespace", "-n", default="default", show_default=True, metavar="NAME")
@click.option(
    "--cluster", default="", metavar="NAME", help="The member of the fleet that it is in."
)
@_http
@_json
def why(subject: str, namespace: str, cluster: str, address: str, as_json: bool) -> None:
    """Say why an object is, or is not, being worked on."""
    kind, _, name = subject.partition("/")
    if not (kind and name):
        raise SetupError(f"{subject!r} is no KIND/NAME. Use, for example, website/blog.")
    query = {"kind": kind, "namespace": namespace, "name": name, "cluster": cluster}
    explanations = _ask(address, "why", list[Explanation], query)
    if cluster and not all(one.cluster for one in explanations):
        raise SetupError(f"The operator at {address} is of a release without fleets.")
    if as_json:
        _print_json(explanations)
    else:
        click.echo("\n".join(map(describe, explanations)), nl=False)


@click.command()
@_http
@_json
def top(address: str, as_json: bool) -> None:
    """Show lanes, tenants, passes, failures and shards: live on a terminal, else once."""
    from reconcilekit.cli.tables import print_plainly
    from reconcilekit.cli.top import draw, show_live

    fetch = functools.partial(_ask, address, "top", Snapshot)
    if as_json:
        _print_json(fetch())
    elif sys.stdout.isatty():
        show_live(fetch)
    else:
        print_plainly(*draw(fetch()))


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
@click.option(
    "--key", "keys", multiple=True, metavar="KEY", help="Say who holds this shard key. Repeatable."
)
@click.option(
    "--cluster",
    "clusters",
    multiple=True,
    metavar="NAME",
    help="Say who holds this cluster of the fleet. Repeatable.",
)
@click.option(
    "--fleet-namespace", metavar="NAME", help="Say who holds each cluster that has a Secret there."
)
@click.option("--fleet-selector", metavar="SELECTOR", help="The Fleet's selector, if it has one.")
@_json
def shards(as_json: bool, **where: Any) -> None:
    """Show the members of a shard group, or of all in a namespace, as their Leases tell."""
    from reconcilekit.cli.shards import print_groups, read_groups

    groups = read_groups(**where)
    if as_json:
        _print_json(groups)
    else:
        print_groups(groups)


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option(
    "--http",
    "addresses",
    envvar="RECONCILEKIT_HTTP",
    multiple=True,
    default=[_ADDRESS],
    show_default=True,
    metavar="HOST:PORT",
    help="Where a replica listens, or kubectl port-forward does. Repeat it for each replica.",
)
@_json
def clusters(names: tuple[str, ...], addresses: tuple[str, ...], as_json: bool) -> None:
    """Show each cluster of the fleet: its state, holder and last error. Name one to see it all."""
    from reconcilekit.cli.clusters import gather, only, print_details, print_fleet

    fleet, errors = gather(addresses, lambda address: _ask(address, "clusters", FleetReport))
    if fleet:
        fleet = only(names, fleet) if names else fleet
        (_print_json if as_json else print_details if names else print_fleet)(fleet)
    if errors:
        raise SetupError("\n".join(errors))


def _print_json(report: object) -> None:
    # As ASCII, because JSON lets the C1 controls through, and a terminal may obey those.
    click.echo(json.dumps(msgspec.to_builtins(report), indent=2))


def _ask(address: str, route: str, cls: type[T], query: Mapping[str, str] | None = None) -> T:
    """Gets one of a running operator's debug routes."""
    host, port = address_of(address)
    # The operator's own setting, such as `:8080`, works here too.
    host = "127.0.0.1" if host in (None, "0.0.0.0", "::") else host
    url = URL.build(scheme="http", host=str(host), port=port, path=f"/debug/{route}", query=query)
    try:
        status, body = anyio.run(_get, url)
    except (aiohttp.ClientError, TimeoutError):
        raise SetupError(
            f"No operator answers at {address}. Run it with --http, and name that with --http "
            f"here. For one in a cluster: kubectl port-forward deployment/NAME {port}"
        ) from None
    if status in (400, 403):
        raise SetupError(body[:500].decode(errors="replace"))
    try:
        return msgspec.json.decode(body, type=cls)
    except msgspec.MsgspecError:
        with_what = " with a fleet" if cls is FleetReport else ""
        raise SetupError(
            f"What answers at {address} is no reconcilekit operator{with_what} (HTTP {status}). "
            "Name the right address with --http."
        ) from None


async def _get(url: URL) -> tuple[int, bytes]:
    async with aiohttp.request("GET", url, timeout=_TIMEOUT, allow_redirects=False) as reply:
        return reply.status, await reply.read()
