"""Runs `paceline` in a fork of a process that has already made the command's imports.

The imports take most of a command's time, and the tests run thousands of commands. `User.start`
and the tests of the commands themselves start the installed program, as a user does.
"""

import atexit
import contextlib
import gc
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

_EXAMPLE = Path(__file__).parents[2] / "examples/digits/job.yaml"
_idle_servers = defaultdict(list)


def run(argv, *, env, cwd, input, timeout, preload=()):
    """Works like `subprocess.run` with captured text."""
    server = _take_server(preload)
    with tempfile.TemporaryDirectory() as directory:
        files = [Path(directory, name) for name in ("stdin", "stdout", "stderr")]
        for file, text in zip(files, (input, "", ""), strict=True):
            file.write_text(text)
        request = {"argv": argv, "env": env, "cwd": cwd, "files": files, "timeout": timeout}
        try:
            print(json.dumps(request, default=str), file=server.stdin, flush=True)
            code = int(server.stdout.readline())
        except BaseException:
            os.killpg(server.pid, signal.SIGKILL)
            raise
        _idle_servers[preload].append(server)
        output = [file.read_text(errors="replace") for file in files[1:]]
    if code == -signal.SIGALRM:
        raise subprocess.TimeoutExpired(argv, timeout, *output)
    return subprocess.CompletedProcess(argv, code, *output)


def _take_server(preload):
    with contextlib.suppress(IndexError):
        return _idle_servers[preload].pop()
    server = subprocess.Popen(
        [sys.executable, "-E", "-P", __file__, *preload],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    )
    atexit.register(server.stdin.close)
    return server


def _serve():
    """Answers each request with an exit code. Returns only in a fork, with its request."""
    for line in sys.stdin:
        if not (pid := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    sys.exit()


def _become(argv, env, cwd, files, timeout):
    for number, path in enumerate(files):
        opened = os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.stdin = argv, open(0, closefd=False)  # noqa: SIM115
    signal.alarm(timeout)


if __name__ == "__main__":
    from paceline.cli.main import main

    for module in sys.argv[1:]:
        importlib.import_module(module)
    # The help imports every subcommand, and the validation builds the models.
    for sys.argv[1:] in (["--help"], ["validate", "-f", str(_EXAMPLE)]):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
            main()
    gc.freeze()
    _become(**_serve())
    main()
