"""The command `simulate`."""

import math
from pathlib import Path

import click

from paceline.cli import options
from paceline.cli.output.terminal import Row, Table, print_object, warn
from paceline.errors import InputError
from paceline.json_types import Json

_POLICIES = ("learning", "edl", "tiresias", "fcfs")


@click.command()
@click.argument("sources", metavar="[WORKLOAD]...", nargs=-1)
@click.option("-f", "--filename", "filenames", multiple=True, metavar="FILE", help="A workload.")
@click.option(
    "--policy",
    "policies",
    multiple=True,
    metavar="NAME,...",
    help=f"Any of {', '.join(_POLICIES)}, edl-asked, fcfs-strict.  [default: the first four]",
)
@click.option("--faults", type=Path, metavar="FILE", help="A trace of node faults.")
@click.option(
    "--fault-speedup",
    type=float,
    default=1,
    metavar="N",
    help="Replay the faults N times as fast as they happened.",
)
@click.option("--plot", type=Path, metavar="FILE.svg", help="Draw the results.")
@options.output
def simulate(
    sources: tuple[str, ...],
    filenames: tuple[str, ...],
    policies: tuple[str, ...],
    faults: Path | None,
    fault_speedup: float,
    plot: Path | None,
    output: str | None,
) -> None:
    """Replay a workload through the scheduler, and compare policies.

    WORKLOAD is a workload file, a CSV or a directory of Pollux's traces, or a workload built into
    Paceline: mixed (the default), edl-training or edl-service.

    \b
    paceline simulate --plot mixed.svg
    """
    # Slow to import, and `paceline --help` imports every command.
    from paceline.simulation.metrics import report_of
    from paceline.simulation.plot import draw
    from paceline.simulation.policies import policies_named
    from paceline.simulation.replay import replay
    from paceline.simulation.sources import read_workloads
    from paceline.simulation.traces import read_faults

    if not 1e-9 <= fault_speedup < math.inf:
        raise InputError(f"--fault-speedup {fault_speedup:g}: give a number above 0")
    if fault_speedup != 1 and not faults:
        raise InputError("--fault-speedup needs a trace; give the trace with --faults")
    if plot and plot.suffix.lower() != ".svg":
        raise InputError(f"--plot {plot}: the plot is an SVG, so end its name with .svg")
    if plot and not plot.parent.is_dir():
        raise InputError(f"--plot {plot}: there is no directory {plot.parent}")
    if plot and plot.is_dir():
        raise InputError(f"--plot {plot}: is a directory")
    chosen = policies_named([n.strip() for each in policies or _POLICIES for n in each.split(",")])
    workloads = [w for each in (*sources, *filenames) or ["mixed"] for w in read_workloads(each)]
    trace = read_faults(faults, fault_speedup) if faults else []
    trials = [
        (workload, {name: replay(workload, policy, trace) for name, policy in chosen.items()})
        for workload in workloads
    ]
    for workload, results in trials:
        for text in dict.fromkeys(text for result in results.values() for text in result.stuck):
            warn(f"{workload.name}: {text}")
        if faults and not any(result.faults for result in results.values()):
            warn(f"{workload.name}: ends before any fault; raise --fault-speedup")
    report = report_of(trials)
    if output:
        print_object(report, output)
    else:
        tables = [(each["name"], each["policies"]) for each in report["workloads"]]
        tables += [("(mean)", report["mean"])] if len(tables) > 1 else []
        rows = [
            _row(name, policy, table[policy], bool(faults))
            for name, table in tables
            for policy in table
        ]
        Table().print(rows)
    if plot:
        plot.write_text(draw(trials), encoding="utf-8", errors="replace")


def _row(workload: str, policy: str, figures: Json, with_faults: bool) -> Row:
    def seconds(name: str) -> str:
        return "-" if figures[name] is None else f"{figures[name]:.0f}s"

    return {
        "WORKLOAD": workload,
        "POLICY": policy,
        "FINISHED": f"{figures['finished']:g}/{figures['jobs']:g}",
        "MEAN": seconds("meanCompletionSeconds"),
        "P99": seconds("p99CompletionSeconds"),
        "PENDING": seconds("meanPendingSeconds"),
        "USE": f"{figures['usePercent']:.1f}%",
        "RESIZES": f"{figures['resizes']:.0f}",
        "PREEMPTIONS": f"{figures['preemptions']:.0f}",
        **({"FAULTS": f"{figures['jobFaults']:.0f}"} if with_faults else {}),
    }
