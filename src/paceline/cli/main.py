"""The `paceline` command. Each subcommand is imported only when it is used."""

import contextlib
import importlib
import os
import sys

import click

from paceline import __version__
from paceline.cli.output.terminal import print_error, silence
from paceline.errors import PacelineError

# The module of each command, in the order of the help.
_MODULES = {
    "run": "run",
    "drill": "drill",
    **dict.fromkeys(["apply", "validate", "convert"], "apply"),
    **dict.fromkeys(["init", "schema"], "init"),
    "get": "get",
    "top": "top",
    "logs": "logs",
    "exec": "exec",
    "wait": "wait",
    "report": "report",
    **dict.fromkeys(["why", "stacks"], "why"),
    **dict.fromkeys(["scale", "suspend", "resume", "restart"], "control"),
    "delete": "delete",
    "queue": "queue",
    "simulate": "simulate",
    "dashboard": "dashboard",
    "controller": "controller",
    **dict.fromkeys(["install", "uninstall", "operator"], "install"),
    "completion": "init",
}

# What kubectl, Slurm, Ray and SkyPilot call them.
_SYNONYMS = {
    **dict.fromkeys(["list", "ls", "ps", "status"], "get"),
    **dict.fromkeys(["submit", "launch"], "run"),
    **dict.fromkeys(["cancel", "kill", "rm", "stop"], "delete"),
    "create": "apply",
    "describe": "why",
    "ssh": "exec",
    "help": "--help",
    "version": "--version",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"paceline.cli.commands.{_MODULES[cmd_name]}")
        command = getattr(module, cmd_name)
        assert isinstance(command, click.Command)
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            # click would exit 1, which a script takes for a job that has failed.
            click.echo(err=True)
            raise click.exceptions.Exit(130) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wraps each first sentence, which click would cut off in the middle."""
        commands = {name: self.get_command(ctx, name) for name in _MODULES}
        rows = [(name, it.get_short_help_str(sys.maxsize)) for name, it in commands.items() if it]
        with formatter.section("Commands"):
            formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES and not args[0].startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            meant = _SYNONYMS.get(args[0]) or next(iter(get_close_matches(args[0], _MODULES)), "")
            hint = f" Did you mean {meant!r}?" if meant else ""
            raise click.UsageError(f"No such command {args[0]!r}.{hint}", ctx)
        return super().resolve_command(ctx, args)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="paceline")
def _paceline() -> None:
    """Runs distributed training jobs, and keeps them training while workers fail, join and leave.

    \b
    Start with:
      paceline run --nproc-per-node 2 train.py
    """


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by our caller; the next file would take its number
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    try:
        _paceline.main(prog_name="paceline")
    except BrokenPipeError:
        os._exit(1)
    except (PacelineError, OSError) as error:
        with contextlib.suppress(OSError):
            print_error(error)
            sys.stdout.flush()
        silence(1, 2)
        sys.exit(getattr(error, "exit_code", 1))
