"""Becomes a warm parent. Usage: python boot.py (script | -m | -c) TARGET ARGS..."""

import sys


def _boot() -> None:
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit("Python 3.9 or newer is needed")
    import os  # under -S it is not loaded yet, and the script must share our `os.environ`

    startup = os.environ.get("PYTHONPATH", "").partition(":")[0] + "/sitecustomize.py"
    if "_paceline_pinned" not in sys.modules and startup.endswith("/pinned-code/sitecustomize.py"):
        with open(startup, "rb") as file:  # -I, -E and -S keep Python from importing it
            exec(
                compile(file.read(), startup, "exec"), {"__name__": "startup", "__file__": startup}
            )
    pristine = set(sys.modules)
    safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    if not safe_path:
        del sys.path[0]
    package = sys.modules["_paceline"] = type(sys)("_paceline")
    package.__path__ = [__file__.rpartition("/")[0]]
    __import__("_paceline.warm.parent")
    parent = sys.modules["_paceline.warm.parent"]
    # The script must find only what a cold start has loaded: it may have its own `select.py`.
    for name in set(sys.modules) - pristine:
        del sys.modules[name]
    parent.main(bool(safe_path))


_boot()
