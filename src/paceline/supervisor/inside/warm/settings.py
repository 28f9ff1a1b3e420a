"""Reads and restores the process-wide state that scripts and imports both use."""

from __future__ import annotations

import _locale
import _signal  # type: ignore[import-not-found]
import os
import sys
from typing import Any

from .libraries import is_loading, namespace

CWD = "the working directory"
# Standard modules that hold some of this state, which must be noted before anyone changes it.
HOLDERS = frozenset({"random", "logging", "decimal", "warnings"})
_RANDOM, _NUMPY = "the generator of random", "NumPy's generator"
_ROOT_LOGGER = "the root logger"
_RECURSION_LIMIT = "the recursion limit"
_SIGNALS = {f"the handler of signal {number}": number for number in _signal.valid_signals()}
_MAX_WORDS = 64
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_prng_impl", "jax_default_matmul_precision")


def generators() -> dict[str, Any]:
    """Returns the random generators' states. An import that changes a state changes all results."""
    state: dict[str, Any] = {}
    if "getstate" in (random := _loaded("random")):
        state[_RANDOM] = random["getstate"]()
    if "get_state" in (numpy := _loaded("numpy.random")):
        found = numpy["get_state"](legacy=False)
        inner = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in found["state"].items()}
        state[_NUMPY] = {**found, "state": inner}
    if "default_generator" in (torch := _loaded("torch")):
        state["PyTorch's generator"] = torch["default_generator"].get_state().tolist()
    return state


def draw(generator: str, words: int) -> None:
    """Draws a number of 32-bit words from a generator."""
    if generator == _RANDOM:
        sys.modules["random"].getrandbits(32 * words)
    else:
        sys.modules["numpy.random"].bytes(4 * words)


def words_drawn(generator: str, before: Any) -> int:
    """Counts the words drawn since the state `before`. Returns 0 if there are too many."""
    if generator not in (_RANDOM, _NUMPY):
        return 0
    after = generators()[generator]
    if generator == _RANDOM:
        sys.modules["random"].setstate(before)
    else:
        sys.modules["numpy.random"].set_state(before)
    for words in range(1, _MAX_WORDS):
        draw(generator, 1)
        if generators()[generator] == after:
            return words
    return 0


def conditions() -> dict[str, Any]:
    """Returns the state that any import may depend on, where we cannot see whether it does."""
    state: dict[str, Any] = {CWD: cwd(), "the locale": _locale.setlocale(_locale.LC_ALL)}
    filters = namespace(sys.modules.get("warnings")).get("filters", ())
    # Libraries turn their own kinds of warning into errors; only a broad filter stops an import.
    state["which warnings are errors"] = [
        each
        for each in filters
        if each[0] == "error" and not each[1] and each[2].__module__ == "builtins"
    ]
    if "getcontext" in (decimal := _loaded("decimal")):
        context = decimal["getcontext"]()
        state["the decimal context"] = context.prec, context.rounding
    if "geterr" in (numpy := _loaded("numpy")):
        raised = [kind for kind, action in numpy["geterr"]().items() if action == "raise"]
        state["NumPy's handling of errors"] = raised
    if hasattr(core := _loaded("torch").get("_C"), "_len_torch_function_stack") and core:
        state["PyTorch's default dtype"] = core.get_default_dtype()
        modes = core._len_torch_function_stack()  # `set_default_device` pushes one
        state["PyTorch's default device"] = core._get_default_device(), modes
    if values := getattr(_loaded("jax").get("config"), "_value_holders", None):
        state["JAX's configuration"] = [values[k].value for k in _JAX_OPTIONS if k in values]
    if "_FLOATX" in (keras := _loaded("keras.src.backend.config")):
        state["Keras's default dtype"] = keras["_FLOATX"]
    if "get_default_dtype" in (paddle := _loaded("paddle")):
        state["Paddle's default dtype"] = paddle["get_default_dtype"]()
    return state


def values() -> dict[str, Any]:
    """Returns the state that an import may set, and that `assign` can undo and set again."""
    state: dict[str, Any] = {name: _signal.getsignal(number) for name, number in _SIGNALS.items()}
    state[_RECURSION_LIMIT] = sys.getrecursionlimit()
    if "root" in (logging := _loaded("logging")):
        root = logging["root"]
        state[_ROOT_LOGGER] = root, root.level, root.handlers[:]
    return state


def assign(name: str, value: Any) -> None:
    if name == _ROOT_LOGGER:
        root, level, root.handlers[:] = value
        root.setLevel(level)
    elif name == _RECURSION_LIMIT:
        sys.setrecursionlimit(value)
    else:
        try:  # noqa: SIM105 - contextlib would be loaded for this alone
            _signal.signal(_SIGNALS[name], _signal.SIG_DFL if value is None else value)
        except ValueError:  # not the main thread, where a cold import could not set it either
            pass


def lists() -> dict[str, list[Any]]:
    """Returns the lists themselves, to which an import may add."""
    found: dict[str, list[Any]] = {"path": sys.path, "meta_path": sys.meta_path}
    if "filters" in (warnings := _loaded("warnings")):
        found["filters"] = warnings["filters"]
    return found


class ListEdit:
    """What was added to one of `lists`, at its front or its back, and what was removed."""

    def __init__(self, name: str, before: list[Any], after: list[Any]) -> None:
        self._name = name
        first_kept = next((at for at, each in enumerate(after) if each in before), len(after))
        self._front = after[:first_kept]
        self._back = [each for each in after[first_kept:] if each not in before]
        self._removed = [each for each in before if each not in after]

    def redo(self) -> None:
        self._edit(self._front, self._removed, self._back)

    def undo(self) -> None:
        self._edit([], self._front + self._back, self._removed)

    def _edit(self, front: list[Any], removed: list[Any], back: list[Any]) -> None:
        if (items := lists().get(self._name)) is not None:
            kept = [each for each in items if each not in removed and each not in front]
            items[:] = [*front, *kept, *(each for each in back if each not in kept)]


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, value in before.items() if after.get(name, value) != value]


def cwd() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""


def _loaded(name: str) -> dict[str, Any]:
    """Returns a module's globals, or nothing during its import, when asking would crash PyTorch."""
    module = sys.modules.get(name)
    return {} if module is None or is_loading(module) else namespace(module)
