"""Usage: python boot.py (script | -m | -c) TARGET ARGS...  Becomes a warm parent."""

import sys


def _boot() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("Python 3.9 or newer is needed")
    pristine = set(sys.modules)
    safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not safe_path:
        del sys.path[0]
    package = sys.modules["_paceline"] = type(sys)("_paceline")
    package.__path__ = [__file__.rpartition("/")[0]]
    __import__("_paceline.parent")
    parent = sys.modules["_paceline.parent"]
    # The script must find only what a cold start has loaded: it may have its own `select.py`.
    for name in set(sys.modules) - pristine:
        del sys.modules[name]
    parent.main(bool(safe_path))


_boot()
