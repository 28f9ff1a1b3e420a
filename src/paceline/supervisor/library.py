"""Lends `paceline.train`, and nothing else of ours, to interpreters that have no Paceline.

The folder that goes on their path holds `paceline/` without an `__init__.py`. Python takes such a
folder only if no real package of that name is on the path, so a Paceline of the user's own wins.
"""

import contextlib
import os

from paceline.protocol.environment import library_dir
from paceline.protocol.messages import Setup

_TRAIN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "train")


def lend_library(setup: Setup) -> None:
    package = os.path.join(library_dir(setup), "paceline")
    # Most jobs never import it, so none fails to start for the lack of it.
    with contextlib.suppress(OSError):
        os.makedirs(package, exist_ok=True)
        os.symlink(_TRAIN, os.path.join(package, "train"))
