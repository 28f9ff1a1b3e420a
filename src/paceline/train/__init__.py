"""Saves and resumes the state of a training script. It imports nothing else of Paceline.

The names here are public, and the manual describes them. Every module is internal. `State` ties the
packages together: `objects` reads the script's objects, `saving` decides when to save them,
`storage` holds the formats, and `resume` restores a run. `in_place` replaces a lost rank while the
other ranks go on.
"""

import importlib.util
import os
from typing import TYPE_CHECKING

from .shards import ShardError, Shards

if os.environ.get("PACELINE_IN_PLACE"):
    importlib.import_module(".in_place.startup", __name__).install()

# Without the callbacks, or `import *` would need both of their frameworks.
__all__ = ["Sampler", "ShardError", "Shards", "State"]

# For each name: its module, and the packages of which that module needs at least one.
_LAZY = {
    "HuggingFaceCallback": ("huggingface", ["transformers"]),
    "LightningCallback": ("lightning", ["lightning", "pytorch_lightning"]),
    "Sampler": ("sampler", ["torch"]),
    "State": ("state", ["torch"]),
}

# Each needs a framework that the script may not have, so none is imported until it is asked for.
if TYPE_CHECKING:
    from .huggingface import HuggingFaceCallback as HuggingFaceCallback
    from .lightning import LightningCallback as LightningCallback
    from .sampler import Sampler as Sampler
    from .state import State as State
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f".{_LAZY[name][0]}", __name__), name)

    def __dir__():
        """Only what can be imported here, because `help` asks for every name."""
        found = [name for name, (_, needs) in _LAZY.items() if any(map(_is_installed, needs))]
        return sorted(["ShardError", "Shards", *found])

    def _is_installed(package):
        return importlib.util.find_spec(package) is not None
