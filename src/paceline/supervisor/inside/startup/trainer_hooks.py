"""Sends `Trainer.fit` and `Trainer.train` through `paceline.train.keep_state`, for `keepState`.

This file is loaded by its path while the interpreter starts. A warm parent may import a Trainer
long before the round, so `paceline.train` is imported only when the script starts to train.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any

# As `protocol.environment.library_dir`. A shell may have removed it from PYTHONPATH.
_LIBRARY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "python")
_MODULE = "paceline.train.keep_state"


def _keep_state() -> Any:
    if _LIBRARY not in sys.path:
        sys.path.append(_LIBRARY)
    try:
        return importlib.import_module(_MODULE)
    except ModuleNotFoundError as error:
        if error.name != _MODULE:
            raise
    raise RuntimeError(
        f"the Paceline that {sys.executable} imports is too old for keepState; "
        "upgrade or uninstall it"
    )


def _wrap(name: str, module: Any) -> None:
    original = getattr(module.Trainer, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **named: Any) -> Any:
        call = functools.partial(original, self, *arguments, **named)
        return _keep_state().run(name, call)

    setattr(module.Trainer, name, method)


HOOKS = {
    "lightning.pytorch.trainer.trainer": functools.partial(_wrap, "fit"),
    "pytorch_lightning.trainer.trainer": functools.partial(_wrap, "fit"),
    "transformers.trainer": functools.partial(_wrap, "train"),
}
