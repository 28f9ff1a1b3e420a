"""The commands `init`, `schema` and `completion`, which write files to start with."""

import json
import os
import re
import shlex
import shutil

import click

from paceline.cli.output.terminal import print_object
from paceline.errors import InputError

_STARTER = """\
# Paths in the command are relative to the directory where you run:  paceline run -f {file}
# `paceline schema` prints what an editor needs to complete and check this file.
apiVersion: paceline.dev/v1
kind: PacelineJob
metadata:
  name: {name}
spec:
  framework: pytorch  # or tensorflow, jax, xgboost, paddle, mpi, horovod, generic
  roles:
    worker:
      command: {command}
      replicas: 2  # each is a pod on a cluster, and a tree of processes on one machine
      processes: 1  # ranks in each replica
      # minReplicas: 1  # with a range, the job can be scaled, and survives the loss of a replica
      # maxReplicas: 4
      # image: registry.example.com/train:1  # only for a cluster
      # resources: {{nvidia.com/gpu: 1}}  # of each replica; a job that asks for no GPU gets none
      # env: {{LEARNING_RATE: "0.1"}}
  # runPolicy:
  #   backoffLimit: 3  # retries failures; check first with `paceline drill` that the script resumes
  # monitor:
  #   hangTimeoutSeconds: 600  # restarts the ranks when none has shown progress for this long
"""
_GREETING = ["echo", "Hello from rank $(RANK) of $(WORLD_SIZE)"]


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-f",
    "--filename",
    default="job.yaml",
    show_default=True,
    metavar="FILE",
    help="The file to write, or - for standard output.",
)
@click.option("--name", help="The job's name.  [default: the script's]")
@click.argument("command", nargs=-1, metavar="[SCRIPT ARGS...]")
def init(filename: str, name: str | None, command: tuple[str, ...]) -> None:
    """Write a starter manifest. It never overwrites a file.

    SCRIPT is a .py file, or any other command. Without it, the ranks only print a greeting.

    \b
    paceline init train.py --epochs 3
    """
    is_script = bool(command) and command[0].endswith(".py")
    if is_script and not os.path.isfile(command[0]):
        raise InputError(f"there is no script {command[0]}; give its path from this directory")
    python = "python" if shutil.which("python") else "python3"
    words = [python, *command] if is_script else list(command) or _GREETING
    text = _STARTER.format(
        file=shlex.quote(filename) if filename != "-" and filename.isprintable() else "FILE",
        name=_scalar(_name_for(command) if name is None else name),
        command=f"[{', '.join(map(_scalar, words))}]",
    )
    _check(text)
    if filename == "-":
        click.echo(text, nl=False)
        return
    try:
        with open(filename, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(
            f"{filename} exists already; name another file with -f before the script"
        ) from None
    except OSError as error:
        raise InputError(f"cannot write {filename}: {error.strerror}") from None
    click.echo(f"wrote {filename}; run it with: paceline run -f {shlex.quote(filename)}")


def _name_for(command: tuple[str, ...]) -> str:
    if not command:
        return "hello"
    # `python train.py` and `torchrun train.py` are named after the script.
    script = next((word for word in command if word.endswith(".py")), command[0])
    stem = os.path.splitext(os.path.basename(script))[0].lower()
    return re.sub(r"[^a-z0-9]+", "-", stem).lstrip("-0123456789")[:63].rstrip("-") or "job"


def _scalar(text: str) -> str:
    """Returns the text as YAML, in quotes unless every parser would read it as this text."""
    is_plain = re.fullmatch(r"(--?)?[A-Za-z][-\w./=]*", text, re.ASCII)
    is_a_value = re.fullmatch(r"(?i)y|n|yes|no|on|off|true|false|null", text)
    if is_plain and not is_a_value:
        return text
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def _check(text: str) -> None:
    from paceline.api.documents import read_documents
    from paceline.formats import read_bundle

    try:
        read_bundle(read_documents("FILE", text.encode()))
    except InputError as error:
        raise InputError(re.sub(r"(?m)^FILE:\d+: ", "", str(error))) from None


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script by which a shell completes commands, flags and the names of jobs.

    \b
    paceline completion bash >> ~/.bashrc
    paceline completion zsh >> ~/.zshrc
    paceline completion fish > ~/.config/fish/completions/paceline.fish
    """
    from click.shell_completion import get_completion_class

    of_shell = get_completion_class(shell)
    assert of_shell
    click.echo(of_shell(ctx.find_root().command, {}, "paceline", "_PACELINE_COMPLETE").source())


@click.command()
def schema() -> None:
    """Print a JSON Schema of Paceline's own kinds, for editors.

    It cannot express rules between fields; `paceline validate` checks those too.

    \b
    paceline schema > paceline.schema.json
    """
    from paceline.installation.editor_schema import editor_schema

    print_object(editor_schema(), "json")
