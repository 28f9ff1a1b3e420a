"""`python -m chaos`: prints the seed, the injected faults, and each invariant that broke."""

import argparse
import os
import secrets
import shlex
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from chaos.cluster import CLUSTER_COMMAND, ClusterBackend
from chaos.in_place.run import InPlaceRun
from chaos.local import LocalBackend
from chaos.results import Results
from chaos.run import DEVICES, Run

_UNSHARED = "CHAOS_UNSHARED"  # holds the id of the process that has been given its namespaces


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m chaos", description="See docs/development/chaos.md."
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--faults", type=int, default=500, help="stop after this many faults")
    parser.add_argument("--minutes", type=float, default=45, help="start no episode after this")
    parser.add_argument("--quick", action="store_true", help="skip the slow faults")
    parser.add_argument("--in-place", action="store_true", help="test recovery in place")
    parser.add_argument("--first-job", type=int, default=1, help="with --in-place: skip to it")
    parser.add_argument(
        "--context", help="a cluster of tools/test-cluster, instead of this machine"
    )
    arguments = parser.parse_args()
    if arguments.faults < 1 or not arguments.minutes > 0:
        parser.error("--faults and --minutes must be above 0")
    if arguments.context and CLUSTER_COMMAND not in os.environ:
        parser.error("the cluster must be a test cluster: run `tools/test-cluster chaos`")
    return arguments


def _unshare(*, network: bool) -> None:
    """Restarts this process in a new mount namespace, and locally in a new network namespace."""
    if os.environ.pop(_UNSHARED, "") != str(os.getpid()):
        kinds = ["--mount", *["--net"] * network, *["--map-root-user"] * bool(os.geteuid())]
        env = os.environ | {_UNSHARED: str(os.getpid())}
        os.execvpe("unshare", ["unshare", *kinds, sys.executable, *sys.orig_argv[1:]], env)


def _report(
    arguments: argparse.Namespace, results: Results, directory: Path, seconds: float
) -> None:
    for kind, count in sorted(results.faults.items()):
        print(f"{count:6}  {kind}")
    injected = results.faults.total()
    print(f"{injected:6}  faults in {results.episode} episodes and {seconds:.0f} s")
    for outcome, count in results.outcomes.most_common():
        print(f"{count:6}  {outcome}")
    print(f"{results.compared:6}  trainings compared with an undisturbed run")
    if injected < arguments.faults:
        print(f"the time limit was reached before {arguments.faults} faults were injected")
    for each in results.findings:
        where = f"episode {each.episode}" + f", job {each.job}" * bool(each.job)
        print(f"BROKEN {each.violation.invariant}: {where}: {each.violation.text}")
    if not results.findings:
        print("every invariant held")
        return
    command = ["tools/test-cluster", "chaos"] if arguments.context else ["python", "-m", "chaos"]
    flags = [
        "--seed",
        str(arguments.seed),
        "--faults",
        str(injected),
        *["--quick"] * arguments.quick,
        *["--in-place", "--first-job", str(arguments.first_job)] * arguments.in_place,
    ]
    print(f"what happened: {directory / 'run.log'}\nto replay: {shlex.join(command + flags)}")


def main() -> int:
    arguments = _arguments()
    _unshare(network=not arguments.context)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also cleans up
    began, directory = time.monotonic(), Path(tempfile.mkdtemp(prefix="chaos-"))
    directory.chmod(0o755)
    print(
        f"seed {arguments.seed}, on {arguments.context or 'this machine'}, in {directory}",
        flush=True,
    )
    backend = (
        ClusterBackend(directory, arguments.context)
        if arguments.context
        else LocalBackend(directory)
    )
    results = Results(directory / "run.log")
    try:
        with backend.set_up(DEVICES):
            run: Run | InPlaceRun = Run(backend, results, arguments.seed, quick=arguments.quick)
            if arguments.in_place:
                run = InPlaceRun(
                    backend, results, arguments.seed, arguments.first_job, quick=arguments.quick
                )
            run.run_episodes(arguments.faults, time.monotonic() + 60 * arguments.minutes)
    except BaseException:
        print(f"the run was interrupted; see {directory / 'run.log'}", file=sys.stderr)
        raise
    _report(arguments, results, directory, time.monotonic() - began)
    if not results.findings:
        shutil.rmtree(directory)
    too_few = results.faults.total() < (1 if arguments.quick else arguments.faults)
    return int(bool(results.findings) or too_few)


if __name__ == "__main__":
    sys.exit(main())
