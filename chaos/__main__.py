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

from chaos.cluster import SWITCHES, ClusterSite
from chaos.local import LocalSite
from chaos.run import DEVICES, Run
from chaos.tally import Tally

_APART = "CHAOS_APART"  # holds the id of the process that has been given its namespaces


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m chaos", description="See docs/development/chaos.md."
    )
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--faults", type=int, default=500, help="stop after this many faults")
    parser.add_argument("--minutes", type=float, default=45, help="start no episode after this")
    parser.add_argument("--quick", action="store_true", help="skip the slow faults")
    parser.add_argument(
        "--context", help="a cluster of tools/test-cluster, instead of this machine"
    )
    arguments = parser.parse_args()
    if arguments.faults < 1 or not arguments.minutes > 0:
        parser.error("--faults and --minutes must be above 0")
    if arguments.context and SWITCHES not in os.environ:
        parser.error("the cluster must be a test cluster: run `tools/test-cluster chaos`")
    return arguments


def _move_apart(*, network: bool) -> None:
    """Restarts this process in a new mount namespace, and locally in a new network namespace."""
    if os.environ.pop(_APART, "") != str(os.getpid()):
        kinds = ["--mount", *["--net"] * network, *["--map-root-user"] * bool(os.geteuid())]
        env = os.environ | {_APART: str(os.getpid())}
        os.execvpe("unshare", ["unshare", *kinds, sys.executable, *sys.orig_argv[1:]], env)


def _report(arguments: argparse.Namespace, tally: Tally, folder: Path, seconds: float) -> None:
    for kind, count in sorted(tally.faults.items()):
        print(f"{count:6}  {kind}")
    landed = tally.faults.total()
    print(f"{landed:6}  faults in {tally.episode} episodes and {seconds:.0f} s")
    print(f"{tally.weighed:6}  trainings compared with an undisturbed run")
    if landed < arguments.faults:
        print(f"the time limit was reached before {arguments.faults} faults were injected")
    for each in tally.findings:
        where = f"episode {each.episode}" + f", job {each.job}" * bool(each.job)
        print(f"BROKEN {each.breach.invariant}: {where}: {each.breach.text}")
    if not tally.findings:
        print("every invariant held")
        return
    command = ["tools/test-cluster", "chaos"] if arguments.context else ["python", "-m", "chaos"]
    flags = ["--seed", str(arguments.seed), "--faults", str(landed), *["--quick"] * arguments.quick]
    print(f"what happened: {folder / 'diary'}\nto replay: {shlex.join(command + flags)}")


def main() -> int:
    arguments = _arguments()
    _move_apart(network=not arguments.context)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also cleans up
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix="chaos-"))
    folder.chmod(0o755)
    print(
        f"seed {arguments.seed}, on {arguments.context or 'this machine'}, in {folder}", flush=True
    )
    site = ClusterSite(folder, arguments.context) if arguments.context else LocalSite(folder)
    tally = Tally(folder / "diary")
    try:
        with site.opened(DEVICES):
            run = Run(site, tally, arguments.seed, quick=arguments.quick)
            run.play(arguments.faults, time.monotonic() + 60 * arguments.minutes)
    except BaseException:
        print(f"the run was interrupted; see {folder / 'diary'}", file=sys.stderr)
        raise
    _report(arguments, tally, folder, time.monotonic() - began)
    if not tally.findings:
        shutil.rmtree(folder)
    fell_short = tally.faults.total() < (1 if arguments.quick else arguments.faults)
    return int(bool(tally.findings) or fell_short)


if __name__ == "__main__":
    sys.exit(main())
