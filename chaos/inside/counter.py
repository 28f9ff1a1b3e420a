"""A very cheap rank that holds every kind of resource that a script can leak.

Its steps are numbered by its round, which reveals a report that is counted for another round.
"""

import fcntl
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time

STEPS_OF_A_ROUND = 1_000_000


def note(kind: str, **details: object) -> dict[str, object]:
    where = {"round": int(os.environ["PACELINE_ROUND"]), "index": int(os.environ["PACELINE_INDEX"])}
    who = {"pid": os.getpid(), "pids": os.readlink("/proc/self/ns/pid"), "time": time.time()}
    with open(os.path.join(os.environ["CHAOS_JOB"], "notes"), "a") as notes:
        notes.write(json.dumps({"kind": kind, **where, **who, **details}) + "\n")
    return {**where, **who}


def has_flag(word: str) -> bool:
    return os.path.exists(os.path.join(os.environ["CHAOS_JOB"], word))


def _take_devices() -> list[int]:
    """Locks a file for each fake device. The lock is free when its last holder has ended."""
    held = []
    for device in filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")):
        held.append(os.open(f"{os.environ['CHAOS_JOB']}/../gpu-{device}", os.O_CREAT | os.O_RDWR))
        try:
            fcntl.flock(held[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("conflict", device=device)
    return held


def _exit_slowly(*_: object) -> None:
    time.sleep(0.4)  # so that a recovery lasts long enough for a second fault to fall into it
    sys.exit(143)


def _main() -> None:
    signal.signal(signal.SIGTERM, _exit_slowly)
    signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
    port = socket.create_server(("127.0.0.1", 0))
    held = [port.fileno(), *_take_devices()]
    subprocess.Popen(["sleep", "86400"], pass_fds=held, start_new_session=True)
    if memory := os.environ.get("PACELINE_MEMORY"):
        os.makedirs(memory, 0o700, exist_ok=True)
    note("start")
    for step in itertools.count(STEPS_OF_A_ROUND * int(os.environ["PACELINE_ROUND"])):
        print(f"step {step}")
        if has_flag("finish"):
            break
        time.sleep(0.2)
    note("done")


if __name__ == "__main__":
    _main()
