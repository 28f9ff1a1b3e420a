"""Facts about this machine: which boot this is, and which GPUs it has."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from paceline.api.model import GPU
from paceline.api.quantities import parse_quantity
from paceline.backends.standalone.database import Database
from paceline.errors import InputError
from paceline.frameworks.contract import RuntimeTraits

TRAITS = RuntimeTraits(loopback="lo" if sys.platform == "linux" else "lo0", shares_hosts=True)
_MAX_GPUS = 1024


@dataclass(frozen=True)
class Capacity:
    amounts: Mapping[str, Decimal]  # a resource that is not named is unlimited
    gpus: tuple[str, ...]


def boot_id() -> str:
    """Returns a value that changes when the machine or the container restarts."""
    if sys.platform != "linux":
        return _output(["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]).strip()
    init_started = ""
    with contextlib.suppress(OSError):
        init_started = Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19]
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{init_started}"


def _output(command: list[str]) -> str:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def parse_capacity(text: str) -> dict[str, Decimal]:
    amounts = {}
    for item in filter(None, map(str.strip, text.split(","))):
        name, _, amount = item.partition("=")
        try:
            amounts[name] = parse_quantity(amount)
        except ValueError:
            raise InputError(f"--capacity: {item!r} is not NAME=AMOUNT, like cpu=8") from None
        if name not in ("cpu", "memory", "ephemeral-storage") and "/" not in name:
            raise InputError(f"--capacity: unknown resource {name!r}; use cpu, memory or {GPU}")
    if amounts.get(GPU, 0) not in range(_MAX_GPUS + 1):
        raise InputError(f"--capacity: {GPU} must be a whole number up to {_MAX_GPUS}")
    return amounts


class Machine:
    def __init__(self, store: Database) -> None:
        # The shell that starts a controller may have a different PATH than the jobs' shells.
        program = shutil.which("nvidia-smi") or shutil.which(store.setting("nvidia-smi")) or ""
        query = [program, "--query-gpu=index,uuid", "--format=csv,noheader"]
        listing, self.problem = _output(query) if program else "", ""
        if program and not listing:
            # If this counted as "no GPUs", new jobs could use the GPUs of running jobs.
            listing = store.setting("gpus")
            then = "the last known GPUs are used" if listing else "no GPU is counted or assigned"
            self.problem = f"{program} failed when the controller started, so {then}"
        store.set_setting("nvidia-smi", program)
        store.set_setting("gpus", listing)
        rows = [line.replace(" ", "").split(",") for line in listing.splitlines()]
        self._index_by_uuid = {row[1]: row[0] for row in rows if len(row) == 2}
        self.declare(store.setting("capacity"))

    def declare(self, declared: str) -> None:
        amounts = parse_capacity(declared)
        gpus = tuple(self._index_by_uuid.values())
        if GPU in amounts:
            gpus = tuple(map(str, range(int(amounts.pop(GPU)))))
        self.capacity = Capacity(amounts, gpus)

    def visible_gpus(self, env: Mapping[str, str]) -> tuple[str, ...]:
        """Returns the GPUs of CUDA_VISIBLE_DEVICES by index, so that a GPU has only one name."""
        if "CUDA_VISIBLE_DEVICES" not in env or not self.capacity.gpus:
            return self.capacity.gpus
        visible = []
        for word in env["CUDA_VISIBLE_DEVICES"].replace(" ", "").split(","):
            named = [index for uuid, index in self._index_by_uuid.items() if uuid.startswith(word)]
            device = named[0] if word.startswith("GPU-") and len(named) == 1 else word
            if device not in self.capacity.gpus and not device.startswith("MIG-"):
                break  # as CUDA does
            visible.append(device)
        return tuple(dict.fromkeys(visible))
