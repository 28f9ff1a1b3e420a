"""Separates the libraries that may be preloaded from other code, which each rank imports itself.

No check can find everything that an arbitrary import does. So only the standard library and the
packages named here are preloaded, with whatever they import themselves.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Collection
from functools import cache
from importlib.machinery import ModuleSpec
from typing import Any

FRAMEWORKS = frozenset(
    {
        *("torch", "torchvision", "torchaudio", "torchdata", "torchgen", "functorch", "triton"),
        *("lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics", "deepspeed"),
        *("transformers", "accelerate", "datasets", "diffusers", "peft", "timm", "trl"),
        *("huggingface_hub", "safetensors", "tokenizers"),
        *("tensorflow", "tensorboard", "keras", "tf_keras", "jax", "jaxlib", "flax", "optax"),
        *("paddle", "xgboost", "lightgbm"),
        *("numpy", "scipy", "sklearn", "pandas", "pyarrow", "sympy", "matplotlib", "PIL"),
    }
)
# The frameworks import these anyway, and scripts often import them first.
_COMPANIONS = frozenset(
    {
        *("absl", "dill", "filelock", "fsspec", "h5py", "jinja2", "joblib", "networkx"),
        *("packaging", "psutil", "regex", "requests", "rich", "setuptools", "six", "tqdm"),
        *("threadpoolctl", "typing_extensions", "yaml"),
    }
)
# Standard modules whose import is itself the action.
_ACTIONS = frozenset({"this", "antigravity", "idlelib", "readline", "rlcompleter", "__main__"})
_STDLIB = os.path.dirname(os.__file__) + os.sep
_STDLIB_DIRS = (_STDLIB, *(entry + os.sep for entry in sys.path if "lib-dynload" in entry))
# The interpreter, the dynamic linker and the C library read these when a process starts.
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "GLIBC_", "MALLOC_", "LC_", "LANG", "TZ", "HOME")
# The frameworks' compiled code puts such names together, so they stand in no file as a whole.
_BUILT_NAMES = ("OMP_", "KMP_", "MKL_", "OPENBLAS_", "FLAGS_", "GLOG_", "ONEDNN_", "DNNL_")
_CHUNK_BYTES = 1 << 22
_SETTLED_NS = (
    2 * 10**9
)  # a directory that changes twice within one tick of its clock keeps its date
_listed: dict[tuple[int, int, int], set[str]] = {}  # by a directory's device, inode and date


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or is_standard(path)


def is_standard(path: str) -> bool:
    return path.startswith(_STDLIB_DIRS) and "-packages/" not in path


def namespace(module: object) -> dict[str, Any]:
    """Returns a module's globals, without triggering a module that loads itself lazily."""
    try:
        found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return found


def find(top_level: str) -> ModuleSpec | None:
    """Finds what importing this name would load now, whatever is loaded already."""
    for finder in sys.meta_path:
        spec = finder.find_spec(top_level, None) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


def search_order() -> list[object]:
    """Returns all that decides what an import finds, except the content of directories."""
    is_fixed = [e for e in sys.path if is_installed(f"{e}/") or not os.path.isdir(e or ".")]
    return [*sys.meta_path, *(e for e in is_fixed if os.path.exists(e))]


class Listing:
    """The names in the directories of `sys.path`, which tell quickly where `find` is of no use."""

    def __init__(self) -> None:
        self.own: set[str] = set()
        self.anywhere: set[str] = set()
        for entry in sys.path:
            try:
                names = _names_in(entry or ".")
            except OSError:
                continue
            self.anywhere |= names
            if not is_installed(f"{entry}/"):
                self.own |= names


def _names_in(directory: str) -> set[str]:
    """Lists a directory again only if it has changed, as importlib does."""
    status = os.stat(directory)
    key = status.st_dev, status.st_ino, status.st_ctime_ns
    names = _listed.get(key) or {package_of(name) for name in os.listdir(directory)}
    if time.time_ns() > status.st_ctime_ns + _SETTLED_NS:
        _listed[key] = names
    return names


def package_of(name: str) -> str:
    return name.partition(".")[0]


def is_loading(module: object) -> bool:
    return bool(namespace(namespace(module).get("__spec__")).get("_initializing"))


def is_standard_module(name: str) -> bool:
    spec = _top_spec(name)
    origin = spec and spec.origin
    return bool(origin and (origin in ("built-in", "frozen") or is_standard(origin)))


def is_library(name: str) -> bool:
    spec = _top_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return bool(places) and all(is_installed(place) for place in places)


def may_preload(name: str, banned: Collection[str]) -> bool:
    parts = name.split(".")
    if not _ACTIONS.isdisjoint(parts):
        return False
    if any(".".join(parts[:depth]) in banned for depth in range(1, len(parts) + 1)):
        return False
    if parts[0] in FRAMEWORKS or parts[0] in _COMPANIONS:
        return is_library(name)
    return is_standard_module(name)


def origin(module: object) -> str | None:
    """Returns the file that a module was loaded from."""
    spec = namespace(module).get("__spec__")
    located = isinstance(spec, ModuleSpec) and spec.has_location and spec.name != "__main__"
    return spec.origin if spec and located else None


def _top_spec(name: str) -> ModuleSpec | None:
    top_level = package_of(name)
    return namespace(sys.modules.get(top_level)).get("__spec__") or find(top_level)


def native_files() -> set[str]:
    """Lists the shared libraries of this process, other than Python's own."""
    if sys.platform != "linux":
        return set()
    with open("/proc/self/maps", "rb") as maps:
        lines = [line for line in maps if b" r-xp " in line and b"/" in line]
    files = {os.fsdecode(line[line.index(b"/") : -1]) for line in lines}
    return {file for file in files if not is_standard(file)}


def is_read_at_start(name: str) -> bool:
    return name.startswith(_READ_AT_START)


def native_code_may_read(files: Collection[str], name: str, *, is_framework: bool = True) -> bool:
    """Guesses whether compiled code reads a variable, since such reads cannot be watched."""
    if files and (sys.platform != "linux" or (is_framework and name.startswith(_BUILT_NAMES))):
        return True
    return any(_contains(file, os.fsencode(name) + b"\0") for file in files)


@cache
def _contains(file: str, needle: bytes) -> bool:
    try:
        with open(file, "rb") as content:
            overlap = b""
            while chunk := content.read(_CHUNK_BYTES):
                if needle in overlap + chunk:
                    return True
                overlap = chunk[-len(needle) :]
    except OSError:
        return True
    return False
