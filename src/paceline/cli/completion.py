"""Offers completions to a shell. A completer never fails, and never takes long."""

import contextlib
import os
import threading
from typing import TYPE_CHECKING

import click

from paceline.client.targets import target_of

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_TIMEOUT_SECONDS = 5

files = click.Path().shell_complete
directories = click.Path(file_okay=False).shell_complete


def job_names(ctx: click.Context, _: click.Parameter, begun: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    offers: list[CompletionItem] = []
    target = target_of(ctx.params.get("context"), ctx.params.get("namespace"))
    taken = ctx.params.get("names") or ()

    def look() -> None:
        with contextlib.suppress(Exception):
            if target.may_have_jobs():
                for job in target.connect(lambda _: None).list_jobs():
                    name, phase = job["metadata"]["name"], job["status"]["phase"]
                    offers.append(CompletionItem(name, help=phase))

    (looking := threading.Thread(target=look, daemon=True)).start()
    looking.join(_TIMEOUT_SECONDS)
    return [each for each in offers if each.value.startswith(begun) and each.value not in taken]


def contexts(_: click.Context, __: click.Parameter, begun: str) -> list[str]:
    import yaml

    names: list[str] = []
    for path in (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep):
        with contextlib.suppress(Exception), open(os.path.expanduser(path)) as file:
            names += [str(each["name"]) for each in yaml.safe_load(file)["contexts"]]
    return [name for name in names if name.startswith(begun)]
