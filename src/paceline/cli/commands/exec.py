"""The command `exec`."""

import os
import sys

import click

from paceline.cli import completion, selection
from paceline.client.base import ExecRequest
from paceline.errors import InputError


class _CommandComesLast(click.Command):
    """Stops parsing at the user's command, so that `ls -la` is not read as our flag -l."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        valued = {spelling for each in options if not each.is_flag for spelling in each.opts}
        at, has_job = 0, False
        while at < len(args) and (word := args[at]) != "--":
            if has_job and not word.startswith("-"):
                args = [*args[:at], "--", *args[at:]]
                break
            has_job |= not word.startswith("-") or word.startswith(("-l", "--selector"))
            at += 1 + (word in valued)
        return super().parse_args(ctx, args)


@click.command(cls=_CommandComesLast)
@click.argument(
    "words", nargs=-1, metavar="NAME [-- COMMAND...]", shell_complete=completion.job_names
)
@click.option("--replica", help="Like worker-1.  [default: the first]")
@click.option("--role", help="The first replica of this role.")
@click.option("-T", "--no-tty", is_flag=True, help="Do not allocate a terminal.")
# kubectl needs these two flags. Here they are the default.
@click.option("-i", "--stdin", is_flag=True, hidden=True, expose_value=False)
@click.option("-t", "--tty", is_flag=True, hidden=True, expose_value=False)
@selection.flags
def exec(
    words: tuple[str, ...],
    replica: str | None,
    role: str | None,
    no_tty: bool,
    selected: selection.Selection,
) -> None:
    """Run a command, or a shell, in a replica, with the replica's environment and directory.

    It exits with the command's code.

    \b
    paceline exec digits
    paceline exec digits --replica worker-1 -- nvidia-smi
    paceline exec digits -- cat metrics.json
    """
    if words and selected.selector is None:
        selected.name, words = words[0], words[1:]
    job, *others = selected.jobs(live=True)
    if others:
        names = ", ".join(each.name for each in (job, *others))
        raise InputError(f"exec is for one job, and {selected.selector} matches {names}")
    terminal = os.isatty(0) and os.isatty(1) and not no_tty
    sys.exit(selected.backend.exec(ExecRequest(job.raw, replica, role, words, terminal)))
