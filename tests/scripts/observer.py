"""Notes everything about its own start that a warm start might get wrong."""

import atexit
import json
import multiprocessing
import os
import random
import signal
import sys

before = {
    "loaded": "peft" in sys.modules,
    "exported": os.environ.get("EAGER_EXPORT"),
    "handler": str(signal.getsignal(signal.SIGUSR1)),
    "path": list(sys.path),
}
os.environ["ABOVE"] = f"rank {os.environ['RANK']}"

import own  # noqa: E402
import peft as eager  # noqa: E402 - a stand-in, under a name that may be preloaded


def child_view(_):
    return [eager.RANK, eager.ABOVE, os.environ["PACELINE_ROUND"], sys.argv[1:]]


def note(kind, **details):
    round_, rank = int(os.environ["PACELINE_ROUND"]), int(os.environ["RANK"])
    with open("events", "a") as events:
        event = {"kind": kind, "job": os.environ["PACELINE_JOB"], "round": round_, "rank": rank}
        events.write(json.dumps({**event, **details}) + "\n")


if __name__ == "__main__":
    atexit.register(note, "atexit")
    main = sys.modules["__main__"]
    children = {}
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            children[method] = pool.map(child_view, [0])
    seen = {
        "before": before,
        "argv": sys.argv,
        "orig_argv": getattr(sys, "orig_argv", [])[1:],
        "path": sys.path,
        "flags": str(sys.flags),
        "cwd": os.getcwd(),
        "main": [__file__, __package__, type(__loader__).__name__, main.child_view is child_view],
        "dunders": sorted(name for name in globals() if name.startswith("__")),
        "alias": sys.modules["__mp_main__"] is main,
        "handlers": {int(n): type(signal.getsignal(n)).__name__ for n in signal.valid_signals()},
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "env": dict(os.environ),
        "eager": [eager.RANK, eager.ABOVE, eager.LOCAL_RANK],
        "own": own.VERSION,
        "children": children,
        "stdin": sys.stdin.read(),
    }
    secrets = [random.random(), multiprocessing.current_process().authkey.hex()]
    note("start", pid=os.getpid(), imported_in=eager.PID, seen=seen, secrets=secrets)
    while not os.path.exists(f"go-{os.environ['PACELINE_JOB']}-{os.environ['PACELINE_ROUND']}"):
        eager.pause()
    sys.exit(int(os.environ["RANK"] == "0") * 17)
