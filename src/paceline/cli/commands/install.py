"""The commands `install` and `uninstall`, and `operator`, which an installation runs."""

import os
import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from paceline.cli import controller_flags, options
from paceline.cli.output.terminal import warn
from paceline.errors import InputError
from paceline.installation.settings import DNS_LABEL, DNS_NAME, GROUPS, PULL_POLICIES, with_defaults
from paceline.json_types import Json

if TYPE_CHECKING:
    from paceline.kube.api import Api

T = TypeVar("T")

_DEFAULTS = with_defaults({})
_WORD = r"[A-Za-z0-9](?:[-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{DNS_NAME}/)?{_WORD}"
_EFFECTS = ["NoSchedule", "PreferNoSchedule", "NoExecute"]


_cluster_flags = options.together(
    click.option(
        "--context",
        envvar="PACELINE_CONTEXT",
        metavar="NAME",
        help="The kubeconfig context of the cluster.",
    ),
    click.option(
        "-n",
        "--namespace",
        default="paceline-system",
        show_default=True,
        help="The operator's namespace.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0),
        default=180,
        metavar="SECONDS",
        help="How long to wait for each step.  [default: 180]",
    ),
)


def _resources_flag(kind: str) -> Callable[[options.F], options.F]:
    usual = ",".join(f"{name}={amount}" for name, amount in _DEFAULTS["resources"][kind].items())
    return click.option(
        f"--{kind}",
        multiple=True,
        metavar="NAME=AMOUNT,...",
        help=f"For each operator pod; merged with the default.  [default: {usual}]",
    )


@click.command()
@click.option("--image", required=True, help="Paceline's image, which you have built and pushed.")
@click.option("--image-pull-policy", type=click.Choice(PULL_POLICIES))
@click.option(
    "--image-pull-secret",
    multiple=True,
    metavar="NAME",
    help="It must be in the operator's namespace and in those of jobs. Can be repeated.",
)
@click.option(
    "--watch-namespace",
    multiple=True,
    metavar="NAME",
    help="Run only the jobs of this namespace. Can be repeated.  [default: all]",
)
@click.option(
    "--et-operator-kinds/--no-et-operator-kinds",
    default=True,
    help="Define ScaleOut and ScaleIn, unless they exist already.  [default: yes]",
)
@click.option(
    "--serve",
    multiple=True,
    type=click.Choice([*GROUPS, "all"]),
    metavar="GROUP",
    help=f"Define and serve the job kinds of {', '.join(GROUPS)}, or all. Can be repeated.",
)
@click.option(
    "--replicas",
    type=click.IntRange(1, 100),
    default=_DEFAULTS["replicas"],
    show_default=True,
    help="The number of operator pods. One is the leader; the others are on standby.",
)
@click.option(
    "--node-selector", multiple=True, metavar="KEY=VALUE,...", help="Where the operator may run."
)
@click.option(
    "--toleration",
    multiple=True,
    metavar="KEY[=VALUE][:EFFECT]",
    help="A taint that the operator tolerates. Can be repeated.",
)
@_resources_flag("requests")
@_resources_flag("limits")
@controller_flags.cluster_scheduler_flags
@controller_flags.cluster_observability_flags
@click.option("--dry-run", is_flag=True, help="Only print the objects. Needs no cluster.")
@_cluster_flags
def install(
    dry_run: bool, context: str | None, namespace: str, timeout: float, **flags: Any
) -> None:
    """Install Paceline in a cluster, or upgrade it. Running jobs keep running.

    Give every setting each time: a setting that is left out goes back to its default.

    \b
    paceline install --context prod --image registry.example.com/paceline:0.1.0
    """
    _check_namespace("--namespace", namespace)
    chosen = _chart_values(flags) | controller_flags.chart_values(flags)
    if dry_run:
        from paceline.api.documents import to_yaml
        from paceline.installation.manifests.objects import namespace_object, objects

        everything = [namespace_object(namespace), *objects(namespace, chosen)]
        click.echo("---\n".join(map(to_yaml, everything)), nl=False)
        return

    from paceline.installation import install as installing

    _on_cluster(
        _named(context),
        lambda api: installing.install(api, namespace, chosen, timeout=timeout, warn=warn),
    )
    click.echo(f"Paceline is ready in {namespace}")


@click.command()
@click.option("--delete-jobs", is_flag=True, help="Also delete jobs that have not finished.")
# For the chart's hook. Only this flag makes the command use the credentials of its own pod.
@click.option("--after-helm", is_flag=True, hidden=True)
@_cluster_flags
def uninstall(
    delete_jobs: bool, after_helm: bool, context: str | None, namespace: str, timeout: float
) -> None:
    """Remove Paceline from a cluster, with all jobs and their logs.

    \b
    paceline uninstall --context prod
    """
    from paceline.installation import uninstall as removing

    _check_namespace("--namespace", namespace)
    if after_helm:
        _on_cluster(None, lambda api: removing.clean_up_after_helm(api, namespace, warn))
        return
    found = _on_cluster(
        _named(context),
        lambda api: removing.uninstall(
            api, namespace, delete_jobs=delete_jobs, timeout=timeout, warn=warn
        ),
    )
    click.echo("Paceline is uninstalled" if found else "Paceline is not installed")


@click.command()
@click.option("--image", required=True, help="Paceline's own image, which brings the supervisor.")
@click.option("--image-pull-policy", "pull_policy", type=click.Choice(PULL_POLICIES))
@click.option("--image-pull-secret", "pull_secrets", multiple=True, metavar="NAME")
@click.option("--watch-namespace", "watched", multiple=True, help="[default: all namespaces]")
@click.option(
    "--serve", "served", multiple=True, metavar="GROUP", help="Another system's API group."
)
@controller_flags.cluster_scheduler_flags
@controller_flags.log_format
def operator(log_format: str | None, **flags: Any) -> None:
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
    settings = Settings(
        pod=pod,
        node=os.environ.get("NODE_NAME", ""),
        namespace=namespace,
        scheduling=Scheduling(**controller_flags.scheduler_settings(flags)),
        log_format=log_format or "text",
        metrics_token=os.environ.get("PACELINE_METRICS_TOKEN", "").strip(),
        webhook_url=os.environ.get("PACELINE_WEBHOOK_URL", "").strip(),
        **{
            name: flags[name]
            for name in ("image", "pull_policy", "pull_secrets", "watched", "served")
        },
    )
    serve(settings)


def _named(context: str | None) -> str:
    if not context:
        raise InputError("name the cluster with --context, or set PACELINE_CONTEXT")
    return context


def _on_cluster(context: str | None, work: Callable[["Api"], Awaitable[T]]) -> T:
    import asyncio

    from paceline.kube.api import Api

    async def connected() -> T:
        api = await Api.connect(context)
        try:
            return await work(api)
        finally:
            await api.close()

    return asyncio.run(connected())


def _chart_values(flags: Json) -> Json:
    """Checks the flags that only `install` has, and returns them as values of the chart."""
    image, groups = flags["image"], flags["serve"]
    for name in flags["watch_namespace"]:
        _check_namespace("--watch-namespace", name)
    for name in flags["image_pull_secret"]:
        _check("--image-pull-secret", name, DNS_NAME, "give the name of a Secret")
    _check("--image", image, r"[A-Za-z0-9\[][-\w.:/@\[\]]*", "write it like HOST/paceline:TAG")
    selectors = flags["node_selector"]
    return {
        "image": image,
        "imagePullPolicy": flags["image_pull_policy"] or "",
        "imagePullSecrets": list(dict.fromkeys(flags["image_pull_secret"])),
        "watchNamespaces": list(dict.fromkeys(flags["watch_namespace"])),
        "etOperatorKinds": flags["et_operator_kinds"],
        "serve": GROUPS if "all" in groups else list(dict.fromkeys(groups)),
        "replicas": flags["replicas"],
        "nodeSelector": _pairs("--node-selector", selectors, f"(?:{_WORD})?", "pool=system"),
        "tolerations": [_toleration(text) for text in flags["toleration"]],
        "resources": _resources(flags["requests"], flags["limits"]),
    }


def _check(flag: str, text: str, pattern: str, advice: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII):
        return match
    raise InputError(f"{flag} cannot be {text!r}; {advice}")


def _check_namespace(flag: str, name: str) -> None:
    _check(flag, name, DNS_LABEL, "a namespace has at most 63 lower-case letters, digits and -")


def _pairs(flag: str, texts: tuple[str, ...], value: str, example: str) -> dict[str, str]:
    pattern = f"(?P<key>{_KEY})=(?P<value>{value})"
    matches = [
        _check(flag, pair, pattern, f"write it like {example}")
        for text in texts
        for pair in text.split(",")
    ]
    return {match["key"]: match["value"] for match in matches}


def _toleration(text: str) -> dict[str, str]:
    match = _check(
        "--toleration",
        text,
        f"(?P<key>{_KEY})(?:=(?P<value>{_WORD}))?(?::(?P<effect>{'|'.join(_EFFECTS)}))?",
        f"write it as KEY[=VALUE][:EFFECT], where EFFECT is one of {', '.join(_EFFECTS)}",
    )
    given = {name: part for name, part in match.groupdict().items() if part}
    return given | {"operator": "Equal" if "value" in given else "Exists"}


def _resources(requests: tuple[str, ...], limits: tuple[str, ...]) -> Json:
    from paceline.api.quantities import parse_quantity

    chosen = {
        kind: _pairs(f"--{kind}", texts, ".+", "cpu=500m,memory=1Gi")
        for kind, texts in [("requests", requests), ("limits", limits)]
    }
    resources: Json = with_defaults({"resources": chosen})["resources"]
    amounts = {}
    for kind, texts in resources.items():
        try:
            amounts[kind] = {name: parse_quantity(text) for name, text in texts.items()}
        except ValueError as error:
            raise InputError(f"--{kind}: {error}") from None
    for name, limit in amounts["limits"].items():
        if amounts["requests"].get(name, 0) > limit:
            raise InputError(
                f"the request for {name}, {resources['requests'][name]}, is above its limit, "
                f"{resources['limits'][name]}; give both --requests and --limits"
            )
    return resources
