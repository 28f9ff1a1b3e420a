"""Real DDP, in which one rank does what the file fault-ROUND says as soon as that appears."""

import atexit
import contextlib
import ctypes
import datetime
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time

import torch
import torch._dynamo  # or the first rank would import it later, and then its warm parent again
from torch import distributed

ORDER = f"fault-{os.environ['PACELINE_ROUND']}"
SILENT = ("sleep", "stopped", "other_collective", "exception_with_a_thread_left")
quiet = threading.Event()


class BadBatch(Exception):
    pass


def exception():
    raise ValueError(f"loss is nan at {time.time()}")


def own_exception():
    raise BadBatch


def exit_code():
    sys.exit(3)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def abort():
    os.abort()


def host_memory():
    torch.empty(1 << 55)


def missing_module():
    __import__("no_such_library")


def missing_command():
    subprocess.run(["no-such-program"], check=True)


# This needs a GPU to happen, so only its words are real.
def gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def known_to_the_user():
    raise OSError("the bucket says SlowDown")


def hang_up():
    """What peers see of a rank's end, long before it comes."""
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, 0) as connection:
            if connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)


def exit_after_its_victims():
    atexit.register(time.sleep, 1)
    atexit.register(hang_up)
    raise KeyError("label")


def exit_only_when_stopped():
    atexit.register(time.sleep, 600)
    atexit.register(hang_up)
    raise IndexError("no such sample")


def exception_with_a_thread_left():
    threading.Thread(target=time.sleep, args=[600]).start()
    raise ZeroDivisionError("empty batch")


def early_exit():
    sys.exit(0)


def sleep():
    time.sleep(600)


def sleep_past_a_collective_timeout():
    time.sleep(600)


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)


def other_collective():
    distributed.barrier(spare)


def chatter():
    """However slow the machine is, only a fault makes the job fall silent."""
    while not quiet.wait(0.2):
        print("alive")


threading.Thread(target=chatter, daemon=True).start()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
distributed.init_process_group("gloo")
spare, due = distributed.new_group(), torch.zeros(1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
while not due:
    model(torch.randn(8, 4)).sum().backward()
    due[0] = os.path.exists(ORDER)
    distributed.all_reduce(due)
    time.sleep(0.05)
with open(ORDER) as file:
    name, culprit = json.load(file)
distributed.barrier()
if distributed.get_rank() == culprit:
    quiet.set()
    globals()[name]()
atexit.register(os._exit, 1)  # a victim is quick to go, which also spares the processor
if name in SILENT:
    quiet.set()
if name == "sleep_past_a_collective_timeout":
    options = distributed.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds=0.5)
    distributed.group.WORLD.allreduce([due], options).wait()
distributed.all_reduce(due)
