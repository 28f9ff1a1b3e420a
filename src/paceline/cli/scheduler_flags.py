"""The scheduler's settings, as flags of `controller start`, `operator` and `install`."""

import click

from paceline.cli import options
from paceline.json_types import Json

# By each flag's parameter, its field of the scheduler's `Settings` and its name in the chart.
_NAMES = {
    "autoscaler": ("autoscaler", "autoscaler"),
    "max_load": ("max_load", "maxLoad"),
    "quota_only": ("quota_only", "quotaOnly"),
    "placement_timeout": ("placement_seconds", "placementTimeout"),
}


def _refuse_nan(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value != value:  # which is inside every range
        raise click.BadParameter("must be a number")
    return value


flags = options.together(
    click.option(
        "--autoscaler",
        type=click.Choice(["learning", "edl"]),
        help="How autoscaled jobs share idle capacity.  [default: learning]",
    ),
    click.option(
        "--max-load",
        type=click.FloatRange(0, 1, min_open=True),
        callback=_refuse_nan,
        help="The share of the capacity that autoscaling may fill.  [default: 0.97]",
    ),
)


cluster_flags = options.together(
    flags,
    click.option(
        "--quota-only",
        is_flag=True,
        help="Admit jobs by quota alone, so that pending pods can make a cluster add nodes.",
    ),
    click.option(
        "--placement-timeout",
        type=click.IntRange(1, 2**31 - 1),
        metavar="SECONDS",
        help="How long an admitted pod may wait for a node.  [default: 300]",
    ),
)


def settings(given: Json) -> Json:
    return {_NAMES[name][0]: value for name, value in given.items() if value}


def chart_values(given: Json) -> Json:
    return {_NAMES[name][1]: value for name, value in given.items() if value}
