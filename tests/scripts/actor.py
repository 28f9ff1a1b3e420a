"""A rank that notes its start in ./events and then does as the test tells it.

Its argument, if any, is Python to run first. Later orders come in the file that it names.
"""

import json
import os
import signal
import subprocess
import sys
import time

env = os.environ
job, round_ = env["PACELINE_JOB"], int(env["PACELINE_ROUND"])
rank = int(env.get("RANK", env.get("PACELINE_INDEX", 0)))
order = f"order-{os.urandom(8).hex()}"


def note(kind, **details):
    event = {"kind": kind, "job": job, "round": round_, "rank": rank, "pid": os.getpid()}
    event |= {"pids": os.readlink("/proc/self/ns/pid"), "order": order}
    with open("events", "a") as events:
        events.write(json.dumps({**event, "time": time.time(), **details}) + "\n")


def on_term(action):
    def handle(*_):
        note("term")
        action()

    signal.signal(signal.SIGTERM, handle)


def spawn(**options):
    """A child that would outlive us, and that notes any SIGTERM."""
    code = "trap 'touch child-got-term' TERM; echo; while :; do sleep 1; done"
    child = subprocess.Popen(["/bin/sh", "-c", code], stdout=subprocess.PIPE, **options)
    child.stdout.readline()
    note("child", child=child.pid)


def announce():
    note("start", supervisor=os.getsid(0), env=dict(env), argv=sys.argv, cwd=os.getcwd())


try:
    exec(sys.argv[1] if sys.argv[1:] else "")
finally:
    announce()
while not os.path.exists(f"finish-{job}"):
    if os.path.exists(order):
        with open(order) as file:
            os.unlink(order)
            exec(file.read())
    time.sleep(0.02)
