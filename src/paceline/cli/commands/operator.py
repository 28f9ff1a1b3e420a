"""The command `operator`."""

import os
from typing import Any

import click

from paceline.cli import controller_flags
from paceline.errors import InputError
from paceline.installation.settings import PULL_POLICIES


@click.command()
@click.option("--image", required=True, help="Paceline's own image, which brings the supervisor.")
@click.option("--image-pull-policy", type=click.Choice(PULL_POLICIES))
@click.option("--image-pull-secret", "pull_secrets", multiple=True, metavar="NAME")
@click.option("--watch-namespace", "watched", multiple=True, help="[default: all namespaces]")
@click.option(
    "--serve", "served", multiple=True, metavar="GROUP", help="Another system's API group."
)
@controller_flags.cluster_scheduler_flags
@controller_flags.log_format
def operator(
    image: str,
    image_pull_policy: str | None,
    pull_secrets: tuple[str, ...],
    watched: tuple[str, ...],
    served: tuple[str, ...],
    log_format: str | None,
    **chosen: Any,
) -> None:
    """Run the controller of a cluster. `paceline install` puts this in a pod.

    \b
    paceline operator --image registry.example/paceline:1
    """
    from paceline.backends.kubernetes.operator import Settings, serve
    from paceline.scheduling.model import Settings as Scheduling

    pod, namespace = os.environ.get("POD_NAME"), os.environ.get("POD_NAMESPACE")
    if not pod or not namespace:
        raise InputError(
            "the operator runs in a pod, where supervisors can reach it, with POD_NAME and "
            "POD_NAMESPACE set; `paceline install` makes that pod"
        )
    node = os.environ.get("NODE_NAME", "")
    sharing = Scheduling(**controller_flags.scheduler_settings(chosen))
    serve(
        Settings(
            pod,
            node,
            namespace,
            watched,
            image,
            image_pull_policy,
            pull_secrets,
            sharing,
            served,
            log_format=log_format or "text",
            metrics_token=os.environ.get("PACELINE_METRICS_TOKEN", "").strip(),
            webhook_url=os.environ.get("PACELINE_WEBHOOK_URL", "").strip(),
        )
    )
