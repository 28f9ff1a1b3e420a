"""Makes an actor speak for a rank that recovers in place. It runs in the namespace of actor.py.

It notes each membership. A joiner is not ready while the file `slow` exists.
"""
# ruff: noqa: F821

import json
import os
import signal
import socket
import threading
import time

line = socket.socket(socket.AF_UNIX)
line.connect(os.environ["PACELINE_SOCKET"])
state = {"stage": "setup"}
store = socket.socket()  # only for a port that no other process has


def say(**changes):
    state.update(changes)
    message = {"watch": "membership", "rank": rank, "round": round_, "body": state}
    line.sendall(json.dumps(message).encode() + b"\n")


def follow():
    for text in line.makefile():
        told = json.loads(text)
        ranks = [each[0] for each in told["members"]]
        note("membership", **told | {"members": ranks, "given": told["rank"], "rank": rank})
        if told["ending"] or rank in told["leaving"]:
            stopping.wait()
            note("saved")
            os._exit(143)
        if not state.get("port"):
            store.bind((told["address"], 0))
            state["port"] = store.getsockname()[1]
            threading.Thread(target=get_ready).start()
        elif told["rank"] is not None and told["version"]:
            committed = told["version"] if told["enough"] else state.get("committed", 0)
            say(stage="training", version=told["version"], committed=committed)


def get_ready():
    while "PACELINE_JOIN" in os.environ and os.path.exists("slow"):
        time.sleep(0.02)
    say(stage="ready" if "PACELINE_JOIN" in os.environ else "training")
    is_ready.set()


stopping, is_ready = threading.Event(), threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
if "PACELINE_IN_PLACE" in os.environ:
    say()
    threading.Thread(target=follow, daemon=True).start()
    if "PACELINE_JOIN" not in os.environ:
        is_ready.wait()
