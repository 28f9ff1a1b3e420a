"""`completion`, and what the shell is offered. An offer never fails, and never takes long."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING

import click

from paceline.home import Home

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_PATIENCE_SECONDS = 5


def job_names(ctx: click.Context, _: click.Parameter, begun: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    from paceline.client.public import Client

    offers: list[CompletionItem] = []
    context, taken = ctx.params.get("context"), ctx.params.get("names") or ()

    def look() -> None:
        with contextlib.suppress(Exception):
            if context or os.path.exists(Home().database):  # or no job has ever run here
                namespace = ctx.params.get("namespace")
                client = Client(context=context or "", namespace=namespace, on_warning=_ignore)
                offers.extend(CompletionItem(job.name, help=job.phase) for job in client.list())

    (looking := threading.Thread(target=look, daemon=True)).start()
    looking.join(_PATIENCE_SECONDS)
    return [each for each in offers if each.value.startswith(begun) and each.value not in taken]


def contexts(_: click.Context, __: click.Parameter, begun: str) -> list[str]:
    import yaml

    names: list[str] = []
    for path in (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep):
        with contextlib.suppress(Exception), open(os.path.expanduser(path)) as file:
            names += [str(each["name"]) for each in yaml.safe_load(file)["contexts"]]
    return [name for name in names if name.startswith(begun)]


def files(_: click.Context, __: click.Parameter, begun: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(begun, type="file")]


def folders(_: click.Context, __: click.Parameter, begun: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    return [CompletionItem(begun, type="dir")]


def _ignore(_: str) -> None:
    pass
