"""The flags that configure a controller, in `controller start`, `operator` and `install`."""

import re

import click

from paceline.cli import options
from paceline.errors import InputError
from paceline.json_types import Json

_MAX_URL_CHARACTERS = 8192
# By each flag's parameter, its field of the scheduler's `Settings` and its name in the chart.
_NAMES = {
    "autoscaler": ("autoscaler", "autoscaler"),
    "max_load": ("max_load", "maxLoad"),
    "quota_only": ("quota_only", "quotaOnly"),
    "placement_timeout": ("placement_seconds", "placementTimeout"),
}

log_format = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    help="The format of the controller's log.  [default: text]",
)


local_observability_flags = options.together(
    click.option(
        "--metrics",
        metavar="[HOST:]PORT",
        help="Serve Prometheus metrics, on loopback unless a host is given. '' is off.",
    ),
    click.option(
        "--webhook-file",
        metavar="FILE",
        help="A file with the URL to notify when a job ends or hangs. - is stdin; '' is off.",
    ),
    log_format,
)


cluster_observability_flags = options.together(
    click.option(
        "--metrics-secret",
        metavar="NAME",
        help="A Secret in the operator's namespace. Its key token protects /metrics on port 8080.",
    ),
    click.option(
        "--webhook-secret",
        metavar="NAME",
        help="A Secret in the operator's namespace. Its key url is the webhook to notify.",
    ),
    log_format,
)


def observability_settings(given: Json) -> Json:
    """Returns the local observability flags that were given, as settings."""
    settings = {}
    if form := given["log_format"]:
        settings["logFormat"] = form
    if (address := given["metrics"]) is not None:
        settings["metrics"] = _address(address) if address else []
    if (path := given["webhook_file"]) is not None:
        settings["webhook"] = _url(path) if path else ""
    return settings


def chart_values(given: Json) -> Json:
    """Returns a cluster's observability flags and scheduler flags as values of the chart."""
    from paceline.installation.settings import DNS_NAME

    values = {"logFormat": given["log_format"] or ""}
    for use in ("metrics", "webhook"):
        values[f"{use}Secret"] = name = given[f"{use}_secret"] or ""
        if name and not re.fullmatch(DNS_NAME, name):
            raise InputError(f"--{use}-secret takes the name of a Secret, not its value")
    return values | {value: given[flag] for flag, (_, value) in _NAMES.items() if given[flag]}


def _address(text: str) -> list[str | int]:
    match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:]+)\]|([-\w.]+))?:)?([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise InputError(f"--metrics cannot be {text!r}; write it like 9464 or 0.0.0.0:9464")
    return [match[1] or match[2] or "127.0.0.1", int(match[3])]


def _url(path: str) -> str:
    if "://" in path:
        raise InputError(
            "--webhook-file takes a file with the URL, because other users can see a command line"
        )
    try:
        with click.open_file(path, encoding="utf-8-sig") as file:
            url = file.read(_MAX_URL_CHARACTERS + 1).strip()
    except OSError as error:
        raise InputError(f"--webhook-file: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"--webhook-file: {path} is not text in UTF-8") from None
    if not url or len(url) > _MAX_URL_CHARACTERS:
        raise InputError(f"--webhook-file: {path} must contain one URL; give '' to turn it off")
    return str(url)


def _refuse_nan(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value != value:  # which is inside every range
        raise click.BadParameter("must be a number")
    return value


scheduler_flags = options.together(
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


cluster_scheduler_flags = options.together(
    scheduler_flags,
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


def scheduler_settings(given: Json) -> Json:
    return {field: given[flag] for flag, (field, _) in _NAMES.items() if given.get(flag)}
