"""Runs as Python starts, from a copy that the supervisor puts first on PYTHONPATH.

It makes the process run the job's own version of its code, and then imports the
`sitecustomize` that Python would have found without it. `docs/guides/code.md` describes the whole.
"""

import os
import sys

_IMPORT_HOOKS = [("PACELINE_DRILL", "drill_probe"), ("PACELINE_KEEP_STATE", "trainer_hooks")]


def _pin(here):  # type: ignore[no-untyped-def]
    before = set(sys.modules)
    package = sys.modules["_paceline_pinned"] = type(sys)("_paceline_pinned")
    package.__path__ = [here]
    __import__("_paceline_pinned.pinned_writes")
    current = package.pinned_sources.Current(os.path.join(here, "code"))
    imports = package.pinned_imports.Imports(current)
    imports.install()
    package.pinned_writes.Writes(current, imports, here).install()
    vars(package).update(real_path=imports.real_path, has_run_code=False)
    imports.on_import = lambda: vars(package).update(has_run_code=True)
    for name in set(sys.modules) - before - {"_paceline_pinned"}:
        del sys.modules[name]
    sys.path_importer_cache.pop(here, None)


def _load(here, name):  # type: ignore[no-untyped-def]
    """Returns the globals of one of our files that stand alone, and leaves no module behind."""
    from _frozen_importlib_external import SourceFileLoader

    path = os.path.join(here, name + ".py")
    namespace = {"__name__": "_paceline_" + name, "__file__": path}
    exec(SourceFileLoader(name, path).get_code(name), namespace)  # type: ignore[arg-type]
    return namespace


def _start():  # type: ignore[no-untyped-def]
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if not entry.endswith("/pinned-code")]
    if sys.version_info >= (3, 9) and "_paceline_pinned" not in sys.modules:
        _pin(here)  # type: ignore[no-untyped-call]
        if os.environ.get("PACELINE_STORE_ADDRESS") or os.environ.get("PACELINE_STAND_IN"):
            _load(here, "torch_startup")["install"]()  # type: ignore[no-untyped-call]
        if os.environ.get("PACELINE_LIBRARY_SIGTERM"):
            _load(here, "sigterm_probe")["install"]()  # type: ignore[no-untyped-call]
        for variable, name in _IMPORT_HOOKS:
            if os.environ.get(variable):
                hooks = _load(here, name)["HOOKS"]  # type: ignore[no-untyped-call]
                _load(here, "after_import")["install"](hooks)  # type: ignore[no-untyped-call]
    if __name__ == "sitecustomize":
        # If the user has none, `site` takes the error for the lack of any.
        ours = sys.modules.pop(__name__)  # noqa: F841  Python 2 clears an unreferenced module
        __import__(__name__)


_start()  # type: ignore[no-untyped-call]
