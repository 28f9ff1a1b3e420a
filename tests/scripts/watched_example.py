"""Runs the train.py beside it until the step in ./steps, if any yet, and notes it in ../events."""

import json
import os
import sys
import time

import train


def note(kind, **details):
    env = os.environ
    event = {"kind": kind, "job": env["PACELINE_JOB"], "round": int(env["PACELINE_ROUND"])}
    event |= {"rank": int(env["RANK"]), "pid": os.getpid(), "time": time.time()}
    event |= {"pids": os.readlink("/proc/self/ns/pid")}
    with open("../events", "a") as events:
        events.write(json.dumps(event | details) + "\n")


with open("/proc/self/cmdline") as cmdline:
    note("start", env=dict(os.environ), argv=sys.argv, warm="boot.py" in cmdline.read())
with open("steps") as file:
    steps = file.read()
sys.argv += ["--steps", steps or "1000000"]
train.STEP_SECONDS = 0 if steps else 0.1  # it idles along while the test waits for something else
model = train.main()
note("trained", weights=sum(each.sum().item() for each in model.parameters()))
