"""Usage: translations.py TRANSLATE < REQUESTS  Asks the real launchers as a supervisor does.

Each request is served by a fork, so that all of them share one import of PyTorch.
"""

import json
import os
import runpy
import socket
import sys

import accelerate.commands.launch  # noqa: F401
import deepspeed.launcher.runner  # noqa: F401

answers = {}
for name, request in json.load(sys.stdin).items():
    ours, theirs = socket.socketpair()
    ours.sendall(json.dumps(request).encode() + b"\n")
    if not (pid := os.fork()):
        os.dup2(os.open(f"{name}.err", os.O_WRONLY | os.O_CREAT), 2)
        sys.argv[:] = sys.argv[1], str(theirs.fileno())
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    theirs.close()
    answer = json.loads(ours.makefile().readline() or "{}")
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with open(f"{name}.err") as said:
        answers[name] = answer | {"code": code, "said": said.read()}
with open("answers.json", "w") as file:
    json.dump(answers, file)
