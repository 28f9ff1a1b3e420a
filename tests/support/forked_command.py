"""Runs `paceline` in a fork of a process that has already imported what a cluster's client needs.

Those imports take most of a second, and the cluster's tests run about a thousand commands.
`User.start` and all local tests start the installed program, as a user does.
"""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "kubernetes_asyncio.config",
        "paceline.cli.commands.apply",
        "paceline.cli.main",
        "paceline.cli.commands.run",
        "paceline.client.kubernetes.client",
        "pytest",  # each fork imports our main module again
    ]
)


def _become(argv, env, cwd, paths):
    for number, path in enumerate(paths):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv, sys.stdin = argv, open(0, closefd=False)  # noqa: SIM115
    try:
        sys.modules["paceline.cli.main"].main()
    finally:
        atexit._run_exitfuncs()


def run(argv, *, env, cwd, input, timeout):
    with tempfile.TemporaryDirectory() as folder:
        paths = [os.path.join(folder, name) for name in ("in", "out", "err")]
        for path, text in zip(paths, (input, "", ""), strict=True):
            with open(path, "w") as file:
                file.write(text)
        command = _FORKS.Process(target=_become, args=(argv, env, cwd, paths))
        command.start()
        try:
            command.join(timeout)
            if command.is_alive():
                raise subprocess.TimeoutExpired(argv, timeout)
        finally:
            command.kill()
        with open(paths[1], errors="replace") as out, open(paths[2], errors="replace") as err:
            return subprocess.CompletedProcess(argv, command.exitcode, out.read(), err.read())
