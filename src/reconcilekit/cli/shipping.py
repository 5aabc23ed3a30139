"""Carries out `manifests`: prints the objects, or writes them as a chart."""

import sys
from pathlib import Path
from typing import Any

import attrs
import click

from reconcilekit.cli.chart.files import RELEASE_NAMESPACE, chart_files
from reconcilekit.cli.chart.folder import write_chart
from reconcilekit.cli.fleet_member import member_manifests_of
from reconcilekit.cli.manifests import Options, manifests_of, parts_of
from reconcilekit.model.errors import SetupError
from reconcilekit.model.yamltext import dump_documents
from reconcilekit.runtime.settings import Settings
from reconcilekit.telemetry.logs import printable


def ship(target: str, *, chart: Path | None, fleet_member: bool, **flags: Any) -> None:
    options = {name: flags.pop(name) for name in attrs.fields_dict(Options)}
    if fleet_member:
        if chart:
            raise SetupError("A member of the fleet needs no chart. Leave --chart out.")
        chosen = {name: options[name] for name in ("name", "install_namespace", "crds")}
        found = member_manifests_of(target, Settings(**flags), **chosen)
        sys.stdout.buffer.write(dump_documents(found))
        return
    if chart is None:
        sys.stdout.buffer.write(dump_documents(manifests_of(target, Settings(**flags), **options)))
        return
    if options["install_namespace"] is not None:
        raise SetupError(
            "A chart goes into its release's namespace. Leave --install-namespace out, and give "
            "`helm install` --namespace."
        )
    options["install_namespace"] = RELEASE_NAMESPACE
    parts = parts_of(target, Settings(**flags), Options(**options), everything=True)
    for note in write_chart(chart, chart_files(parts)):
        click.echo(printable(f"Note: {note}"), err=True)
    click.echo(printable(f"Wrote the chart {parts.installation.name} to {chart}."), err=True)
