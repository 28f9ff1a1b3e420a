"""The command `drill`."""

import signal
import sys
from typing import Any

import click

from paceline.cli import options
from paceline.cli.launch import Launch, WithTorchrunFlags, prepare
from paceline.cli.output.attach import Interruptions
from paceline.cli.output.terminal import plain, print_object, warn
from paceline.client.base import Job
from paceline.client.drill.job import DrillJob, Interrupted, drill_manifest
from paceline.client.drill.runner import TRAIN_SECONDS, Drill
from paceline.client.drill.trials import FAULTS, Trial, verdict_of
from paceline.errors import InputError, NotFoundError
from paceline.json_types import Json

_SECONDS = click.FloatRange(0, 2**31, min_open=True)
_EXIT_CODES = {"safe": 0, "unsafe": 1, "unknown": 3}
# By what a trial's outcome or message holds.
_ADVICE = {
    "started-over": "Save checkpoints as it trains, and load the latest when it starts. "
    "If it saves rarely, give a longer --train-seconds.",
    "lost-state": "Save and load the weights, the optimizer, the learning rate scheduler and the "
    "position in the data, as paceline.train does.",
    "no step was seen": "Print lines like `step 120`, or give --progress-pattern. "
    "If it is slow to start, give a longer --timeout.",
    "too soon": "Let it train for longer, or choose fewer --faults.",
}


@click.command(cls=WithTorchrunFlags)
@click.argument("words", nargs=-1, metavar="SCRIPT [ARGS]...")
@click.option("--faults", default=",".join(FAULTS), show_default=True, help="In this order.")
@click.option(
    "--train-seconds",
    type=_SECONDS,
    metavar="SECONDS",
    help=f"How long it trains before each fault.  [default: {TRAIN_SECONDS:g}, or a sixth of it]",
)
@click.option(
    "--timeout",
    type=_SECONDS,
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a step.",
)
@click.option("--progress-pattern", metavar="REGEX", help="Finds the step in a line of output.")
@options.output
@click.option("--name", help="[default: the script's or the job's name, made unique]")
@options.keep_state
@options.manifest_flags
@options.ignore_resources
@options.target
@click.pass_obj
def drill(
    torchrun_flags: dict[str, str],
    /,
    faults: str,
    train_seconds: float | None,
    timeout: float,
    progress_pattern: str | None,
    output: str | None,
    name: str | None,
    **of_run: Any,
) -> None:
    """Find out whether a script survives a kill, a freeze, a preemption and a resize.

    It takes what `run` takes, and really runs the script, so give it a new directory for its
    checkpoints. Exits 0 if the script is safe, 1 if it is not, and 3 if the drill cannot tell.

    \b
    paceline drill --nnodes 1:2 --nproc-per-node 2 train.py --out /tmp/drill
    paceline drill -f job.yaml -o json
    """
    chosen = [each.strip() for each in faults.split(",")]
    if unknown := [each for each in chosen if each not in FAULTS]:
        raise InputError(f"--faults: there is no {unknown[0]!r}; choose from {', '.join(FAULTS)}")
    launch = prepare(torchrun_flags, **of_run)
    manifest = drill_manifest(launch.manifest, name, progress_pattern)
    if name is not None:
        _require_free(launch, manifest)
    if launch.has_other_objects:
        warn("the file's other objects are applied too, and stay after the drill")
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup
    signals = Interruptions(launch.client, *hangup).signals
    job = launch.submit(manifest, "run")

    def amend(monitor: Json) -> None:
        spec = manifest["spec"] | {"monitor": manifest["spec"]["monitor"] | monitor}
        launch.submit(manifest | {"spec": spec}, "apply", quiet=True)

    drill_job = DrillJob(launch.client, job, amend, _say, lambda: bool(signals))
    runner, tail = Drill(drill_job, train_seconds, timeout), []
    try:
        _say(f"{job['metadata']['name']} submitted; waiting for its first steps")
        trials = runner.run(chosen)
        if verdict_of(trials) != "safe":  # the logs are deleted with the job
            tail = [f"  {line}" for line in drill_job.results.last_lines]
    except Interrupted:
        sys.exit(128 + signals[0])
    finally:
        # With its grace period if it can use one, or a checkpoint could be left half written.
        launch.client.delete(job, force=runner.frozen)
    for line in ["its last output:", *tail] if tail else ():
        _say(line)
    _report(trials, output)
    sys.exit(_EXIT_CODES[verdict_of(trials)])


def _require_free(launch: Launch, manifest: Job) -> None:
    """Refuses a name that is taken, because `run` would replace a finished job and its logs."""
    wanted = manifest["metadata"]
    client = launch.client
    client.namespace = wanted.get("namespace") or client.namespace
    try:
        client.get(wanted["name"])
    except NotFoundError:
        return
    raise InputError(f"--name: there is a job {wanted['name']} already; choose another")


def _say(text: str) -> None:
    click.echo(f"paceline: {plain(text)}", err=True)


def _report(trials: list[Trial], output: str | None) -> None:
    verdict = verdict_of(trials)
    found = " ".join(f"{trial.outcome} {trial.message}" for trial in trials)
    advice = " ".join(text for phrase, text in _ADVICE.items() if phrase in found)
    if verdict == "safe":
        compared = dict.fromkeys(each for trial in trials for each in trial.compared)
        advice = f"Compared: {', '.join(['step numbers', *compared])}."
    if output:
        rows = [
            {"fault": t.fault, "outcome": t.outcome, "seconds": t.seconds}
            | {"stepsLost": t.steps_lost, "stepBefore": t.step_before, "stepAfter": t.step_after}
            | {"compared": list(t.compared), "message": t.message}
            for t in trials
        ]
        print_object({"verdict": verdict, "advice": advice, "faults": rows}, output)
        return
    form = "{:<10}{:<15}{:>7}{:>13}   {}".format
    click.echo(form("FAULT", "OUTCOME", "TOOK", "STEPS LOST", "MESSAGE"))
    for trial in trials:
        took = "-" if trial.seconds is None else f"{trial.seconds:.1f}s"
        lost = "-" if trial.steps_lost is None else trial.steps_lost
        click.echo(form(trial.fault, trial.outcome, took, lost, plain(trial.message)))
    said = {"safe": "Safe.", "unsafe": "Not safe.", "unknown": "Cannot tell."}[verdict]
    click.echo(f"\n{said} {advice}".rstrip())
