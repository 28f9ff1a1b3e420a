"""Measures the operator and the local controller at full size and at a tenth of it.

Exits 1 if a target is missed. `docs/development/scalability.md` has the method and the results.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[2]
_SHAPES = {"many": (1000, 10), "large": (1, 2000)}  # jobs, and the replicas of each
_LONGEST_SECONDS = 1200
# Fake nodes have no kubelet to say that they are ready, and their pods no network.
_FOR_FAKE_NODES = {
    "CLUSTER_APISERVER_FLAGS": "--disable-admission-plugins TaintNodesByCondition",
    "CLUSTER_CONTROLLER_FLAGS": "--controllers *,-node-lifecycle-controller,-ttl-controller,"
    "-endpoints-controller,-endpointslice-controller,-endpointslice-mirroring-controller",
}
_GROWING = {
    "create": "Time to create all pods (s)",
    "create_processor": "  the operator's CPU time for that (s)",
    "start_processor": "  its CPU time from then until all pods run (s)",
    "recover": "Failure until all have the next round (s)",
    "idle_share": "Heartbeats (share of a core)",
    "stepping_share": "  with each replica's steps (share of a core)",
    "deciding": "Operator's restart to a new job's pod (s)",
    "resuming": "  to a failed job's next round (s)",
    "restart": "  and to every supervisor adopted (s)",
    "memory": "The operator's peak memory (MB)",
}
Figures = dict[str, Any]


def _measure(jobs: int, replicas: int) -> Figures:
    """Measures one size on a new control plane, and keeps its logs after an error."""
    print(f"{jobs} x {replicas} replicas", flush=True)
    folder = tempfile.mkdtemp(prefix="paceline-scale-")
    env = os.environ | _FOR_FAKE_NODES | {"CLUSTER_DIR": folder}

    def cluster(*words: str) -> bytes:
        command = [str(_ROOT / "tools/cluster"), *words]
        return subprocess.check_output(command, env=env, cwd=_ROOT, timeout=_LONGEST_SECONDS)

    try:
        cluster("install")
        cluster("up", "--control-plane-only")
        words = "-m", "bench.scale.cluster", folder, str(jobs), str(replicas)
        figures = dict(json.loads(cluster("run", sys.executable, *words)))
    finally:
        cluster("down")
    shutil.rmtree(folder)
    return figures | {"rate": jobs * replicas / figures["create"]}


def _report(shape: str, tenth: Figures, full: Figures) -> bool:
    print(f"\n{shape:<50}{'a tenth':>10}{'full':>10}{'growth':>8}")
    for key, title in _GROWING.items():
        print(f"{title:<50}{tenth[key]:>10.3f}{full[key]:>10.3f}{full[key] / tenth[key]:>8.1f}")
    for key, title in [("rate", "Pods per second"), ("bare", "  of a minimal client")]:
        print(f"{title:<50}{tenth[key]:>10.0f}{full[key]:>10.0f}")
    print(f"{'CPU time for each created pod (ms)':<50}{'bare':>10}{'ours':>10}")
    for name, bare in sorted(full["bare_costs"].items()):
        print(f"  {name:<48}{bare:>10.2f}{full['create_costs'][name]:>10.2f}")
    share, growth = full["rate"] / full["bare"], max(full[k] / tenth[k] for k in _GROWING)
    targets = {
        f"pods at 0.6 of the minimal client's rate or more: {share:.2f}": share >= 0.6,
        "under 500 MB": full["memory"] < 500,
        f"no writes except the Lease while idle: {full['idle_writes']}": not full["idle_writes"],
        "deciding for a new job within 30 s of a restart": full["deciding"] < 30,
        "and for a job that failed meanwhile": full["resuming"] < 30,
        f"nothing grows more than tenfold: {growth:.1f}": growth <= 10,
    }
    if shape == "large":
        targets["the next round in under 1 s"] = full["recover"] < 1
        targets["heartbeats under 20% of a core"] = full["idle_share"] < 0.2
    for target, is_met in targets.items():
        print("met    " if is_met else "MISSED ", target)
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*_SHAPES, "local"], action="append")
    parts, verdicts = parser.parse_args().only or [*_SHAPES, "local"], []
    for part in parts:
        if part == "local":
            command = [sys.executable, "-m", "bench.scale.local"]
            verdicts.append(subprocess.call(command, cwd=_ROOT) == 0)
        else:
            jobs, replicas = _SHAPES[part]
            tenth = _measure(jobs // 10, replicas) if jobs > 1 else _measure(1, replicas // 10)
            verdicts.append(_report(part, tenth, _measure(jobs, replicas)))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
