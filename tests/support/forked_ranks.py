"""Runs a function as the ranks of one round. They are forks, so PyTorch is imported only once."""

import gc
import importlib
import os
import pickle
import socket
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
from torch import distributed

# Otherwise every rank would import these. Every optimizer imports the first.
for name in ("torch._dynamo", "torch.utils.serialization", "paceline.train.state"):
    importlib.import_module(name)


class Ended(NamedTuple):
    code: int
    result: object
    said: str


def run(function, size=1, env=lambda rank: {}):
    """Calls `function(rank)` in each. A negative code is a signal."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as store:
        files = [Path(folder, str(rank)) for rank in range(size)]
        pids = []
        for rank, file in enumerate(files):
            if not (pid := os.fork()):
                _live(function, rank, size, env(rank), file, store)
            pids.append(pid)
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        return [
            Ended(
                code,
                pickle.loads(file.read_bytes()) if file.exists() else None,
                file.with_suffix(".said").read_text(),
            )
            for code, file in zip(codes, files, strict=True)
        ]


def results(function, size=1, env=lambda rank: {}):
    ended = run(function, size, env)
    assert not any(each.code for each in ended), "\n".join(each.said for each in ended)
    return [each.result for each in ended]


def _live(function, rank, size, env, file, listener):
    code = 1
    gc.freeze()  # a full collection would copy all of the parent's memory
    try:
        sys.stderr = file.with_suffix(".said").open("w", buffering=1)
        for name in [name for name in os.environ if name.startswith("PACELINE_")]:
            del os.environ[name]
        os.environ.update(env, GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
        torch.set_num_threads(1)
        serving = {"master_listen_fd": listener.fileno()} if rank == 0 else {}
        store = distributed.TCPStore(*listener.getsockname(), size, rank == 0, **serving)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
        file.write_bytes(pickle.dumps(function(rank)))
        code = 0
    except SystemExit as leaving:
        code = leaving.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
