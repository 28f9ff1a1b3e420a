"""Runs in place of torchrun or another launcher. Usage: standin.py SOCKET COMMAND...

This shim hands its command line, environment and streams to the supervisor, which runs the ranks.
It exits with their result. The file's path must not change; see `paths.py`.
"""

import json
import os
import socket
import sys

_SEVERAL_RANKS = (
    "by one of several ranks of this replica. Set the role's `processes` to 1 and let "
    "--nproc-per-node, --num_processes or --num_gpus give the number."
)
_OTHER_NODE = (
    "on another node of a Slurm step. Paceline does not join several machines; call the launcher "
    "without srun."
)


def main() -> int:
    if sys.argv[-1] in ("-h", "--help") and sys.argv[-2].endswith(("torchrun", ".run")):
        print("Paceline replaces torchrun here. `paceline run --help` lists its flags.")
        return 0
    call = {
        "name": "torchrun",
        "command": sys.argv[2:],
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "umask": os.umask(0o077),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(sys.argv[1])
        except OSError:
            on_other_node = os.environ.get("SLURM_NODEID", "0") != "0"
            why = _OTHER_NODE if on_other_node else _SEVERAL_RANKS
            print(f"paceline: {os.path.basename(sys.argv[2])} was called {why}", file=sys.stderr)
            return 2
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps(call).encode() + b"\n")
        answer = json.loads(connection.makefile().readline() or '{"code": 1}')
    if "error" in answer:
        print(f"{answer.get('name', 'torchrun')}: {answer['error']}", file=sys.stderr)
    return int(answer["code"])


if __name__ == "__main__":
    sys.exit(main())
