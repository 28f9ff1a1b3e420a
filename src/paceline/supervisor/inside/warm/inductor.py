"""Saves a restarted rank the probes with which TorchInductor tests the CPU's vector instructions.

In every process that compiles, TorchInductor starts a Python for each kind of instruction, only to
see whether a test library can be loaded. That takes about a second, and the answer stays the same.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from .libraries import namespace
from .stage import stamp

# The supervisor makes this directory anew for each replica, so no answer reaches another machine.
_STARTUP = os.environ.get("PYTHONPATH", "").partition(":")[0]


def remember_probes() -> None:
    """Wraps the probe, if the rank has imported it. A probe that has failed is always repeated."""
    module = namespace(sys.modules.get("torch._inductor.cpu_vec_isa"))
    probe: Any = getattr(module.get("VecISA"), "_probe_load", None)
    if not probe or probe.__module__ == __name__ or not _STARTUP.endswith("/pinned-code"):
        return

    def _probe_load(self: object, path: str, *arguments: object, **options: object) -> Any:
        import hashlib

        torch = f"{os.path.dirname(module['torch'].__file__)}/lib/libtorch_cpu.so"
        loader = sorted(each for each in os.environ.items() if each[0].startswith("LD_"))
        inputs = repr((path, stamp(path), stamp(torch), loader, arguments, options))
        marker = f"{_STARTUP}/probed/{hashlib.sha256(inputs.encode()).hexdigest()}"
        if os.path.exists(marker):
            return True
        if (loads := probe(self, path, *arguments, **options)) is True:
            try:  # noqa: SIM105 - contextlib would be loaded for this alone
                os.makedirs(marker)
            except OSError:  # another rank was quicker, or the disk is full
                pass
        return loads

    module["VecISA"]._probe_load = _probe_load
