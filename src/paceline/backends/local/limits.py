"""Finds out whether the controller's process can start more replicas, and if not, why."""

import errno
import os
import resource
import sys
import threading

import paceline.supervisor
from paceline.errors import PacelineError

SUPERVISOR = os.path.join(os.path.dirname(paceline.supervisor.__file__), "__main__.py")
# Kept free for commands and for the controller's own work. Each replica takes one descriptor.
RESERVED_DESCRIPTORS = 8
_OWN_DESCRIPTORS = 16
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def max_replicas() -> int:
    return max(file_limit() - _OWN_DESCRIPTORS - RESERVED_DESCRIPTORS, 0)


def has_free_descriptors(count: int) -> bool:
    taken: list[int] = []
    try:
        while len(taken) < count:
            taken.append(os.dup(2))
    except OSError:
        return False
    finally:
        for descriptor in taken:
            os.close(descriptor)
    return True


def too_few_files() -> str:
    return (
        f"the controller may open only {file_limit()} files, which is enough for {max_replicas()} "
        "replicas in all; run `paceline controller stop` in a shell with a higher `ulimit -Hn`"
    )


def missing_installation() -> str:
    for path in (sys.executable, SUPERVISOR):
        if not os.path.exists(path):
            return (
                f"the installation that the controller runs from is gone ({path} does not exist); "
                "run `paceline controller stop`, and the next command starts a new controller, "
                "which adopts the running jobs"
            )
    return ""


def no_new_process() -> str:
    """Returns why no process can be started. It tries a thread, which counts as a process."""
    try:
        threading.Thread(daemon=True).start()
    except RuntimeError:
        return shortage(OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)))
    return ""


def shortage(error: OSError) -> str:
    """Explains an error of the machine or the controller. For other errors the text is empty."""
    if error.errno not in _SHORTAGES:
        return missing_installation()
    if error.errno == errno.EMFILE:
        return too_few_files()
    advice = "end other processes, or raise `ulimit -u` or the container's limit"
    return f"the controller cannot start a process ({error.strerror}); {advice}"


def require_installation(verb: str) -> None:
    if why := missing_installation():
        raise PacelineError(f"cannot {verb}: {why}")


def require_room(verb: str, replicas: int) -> None:
    """Raises PacelineError if this controller could never start so many replicas."""
    require_installation(verb)
    if why := too_few_files() if replicas > max_replicas() else no_new_process():
        raise PacelineError(f"cannot {verb}: {why}")
