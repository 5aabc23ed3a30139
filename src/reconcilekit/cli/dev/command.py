"""Checks the arguments, starts the control plane, and runs the operator once or again and again."""

import os

import attrs
import click

from reconcilekit.cli.dev.environment import Environment
from reconcilekit.cli.dev.options import Options
from reconcilekit.cli.dev.running import run_operator
from reconcilekit.cli.dev.screen import Screen
from reconcilekit.cli.loading import locate
from reconcilekit.runtime.settings import from_environment
from reconcilekit.testing.binaries import require_local_extra


def run_dev(options: Options) -> None:
    if options.reload and options.exit_when_settled:
        raise click.UsageError("--reload never exits by itself. Drop it or --exit-when-settled.")
    if options.fleet_sample_paths and not options.clusters:
        raise click.UsageError("--apply-in-fleet needs a member. Add one with --cluster NAME.")
    locate(options.target)
    options = attrs.evolve(options, flags=options.flags.over(from_environment(os.environ)))
    screen = Screen()
    environment = Environment(options, screen)
    if options.reload:
        require_local_extra("watchfiles")
        from reconcilekit.cli.dev.reload.supervisor import Supervisor

        Supervisor(options, environment, screen).run()
    else:
        with environment.running():
            run_operator(options, environment, screen)
