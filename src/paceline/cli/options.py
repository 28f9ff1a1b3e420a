"""Flags that several commands share."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import click

from paceline.cli import completion
from paceline.client.targets import target_of
from paceline.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
NAME_OR_SELECTOR = "give either a job's name or -l SELECTOR"


def together(*flags: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combines several option decorators. The help lists the options in this order."""

    def add(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return add


output = click.option("-o", "--output", type=click.Choice(["json", "yaml"]))
all_namespaces = click.option(
    "-A", "--all-namespaces", is_flag=True, help="Include every namespace."
)

_target_flags = together(
    click.option(
        "-n", "--namespace", help="The job's namespace.  [default: the context's, or default]"
    ),
    click.option(
        "--context",
        envvar="PACELINE_CONTEXT",
        metavar="NAME",
        shell_complete=completion.contexts,
        help="The kubeconfig context of a cluster.  [default: this machine]",
    ),
)


def target(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --context and --namespace, and passes them to the command as one `target`."""

    @functools.wraps(command)
    def call(*args: Any, context: str | None, namespace: str | None, **flags: Any) -> Any:
        return command(*args, target=target_of(context, namespace), **flags)

    return _target_flags(call)


def selector(purpose: str) -> Callable[[F], F]:
    def check(context: click.Context, _: click.Parameter, text: str | None) -> str | None:
        # An empty selector is probably a variable that is not set, and does not mean every job.
        if text == "" and not context.resilient_parsing:
            raise InputError("-l is empty; give a selector such as sweep=lr")
        return text

    return click.option("-l", "--selector", callback=check, help=f"{purpose}: a=b,c!=d,e,!f.")


def _parse_overrides(_: click.Context, __: click.Parameter, words: tuple[str, ...]) -> list[Any]:
    if not words:
        return []
    from paceline.client.manifests.overrides import Override  # slow to import

    return [Override.parse(word) for word in words]


# Says which files to read, and adds what they leave out. See `read_files`.
reading_flags = together(
    click.option(
        "-f",
        "--filename",
        "filenames",
        multiple=True,
        metavar="FILE",
        shell_complete=completion.files,
        help="A manifest, a directory of manifests, or - for standard input.",
    ),
    click.option("--image", help="The image of every role. Not used locally."),
    click.option("--command", metavar="LINE", help="The command of each role that has none."),
    click.option(
        "--set",
        "overrides",
        multiple=True,
        metavar="PATH=VALUE",
        callback=_parse_overrides,
        help="Change a field of each job, as in spec.roles.worker.env.LR=0.1. Can be repeated.",
    ),
    click.option(
        "--placeholder",
        "placeholders",
        multiple=True,
        metavar="NAME=VALUE",
        help="Fill {{.NAME}} in the command of a Flyte task.",
    ),
    click.option(
        "--task-type",
        type=click.Choice(["pytorch", "tensorflow", "mpi"]),
        help="The type of a Flyte plugin's message that comes without its task.",
    ),
)


# Says which files to read, and how to run what they describe.
manifest_flags = together(
    reading_flags,
    click.option(
        "--mount",
        "mounts",
        multiple=True,
        metavar="PATH=DIR",
        help="Use the local DIR wherever the manifest names PATH.",
    ),
    click.option(
        "--workdir",
        metavar="DIR",
        shell_complete=completion.directories,
        help="The directory to run in. A cluster gets a copy, of at most 768 KiB compressed.",
    ),
)
keep_state = click.option(
    "--keep-state",
    metavar="DIR",
    shell_complete=completion.directories,
    help="Make an unchanged Lightning or Hugging Face Trainer save in DIR, and resume from there.",
)


ignore_resources = click.option(
    "--ignore-resources", is_flag=True, help="Start now, and neither count nor assign GPUs."
)
