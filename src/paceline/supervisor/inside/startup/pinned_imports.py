"""Makes imports, the main script and `open` give the job's own version of each Python file.

Every path stays what it is, and only the content is replaced. The classes of the import system are
changed in place, since editable installs and `spec_from_file_location` go past any finder of ours.
"""

from __future__ import annotations

import _frozen_importlib_external as machinery
import _imp
import _thread
import builtins
import io
import marshal
import os
import sys

from .pinned_snapshot import is_file, is_library, read, write
from .pinned_sources import RESTART, Current, Source, Sources

TYPE_CHECKING = False  # importing typing would slow the start of every Python process
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, TracebackType
    from typing import Any

_Loader, _Finder = machinery.SourceFileLoader, machinery.FileFinder
_HERE = os.path.dirname(__file__)
# The standard library, and the directory that holds `paceline.train`. Every import searches both.
_NOT_THE_JOBS = (os.path.dirname(os.__file__) + "/", os.path.dirname(_HERE) + "/python/")


class Replacement:
    """Takes the place of a built-in function. Unlike a Python function, it is never bound."""

    def __init__(self, original: Callable[..., Any], new: Callable[..., Any], module: str) -> None:
        self.__wrapped__, self._new, self.__module__ = original, new, module
        for name in ("__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(original, name))

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        try:
            return self._new(self.__wrapped__, *arguments, **options)
        except Exception as error:
            error.__traceback__ = _without_our_frames(error.__traceback__)
            raise

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def watch(module: Any, name: str, watcher: Callable[..., None]) -> Any:
    """Shows `watcher` the arguments of each call of a built-in function, before that call."""

    def call(original: Any, /, *arguments: Any, **options: Any) -> Any:
        try:  # noqa: SIM105  importing contextlib would slow the start of every Python process
            watcher(*arguments, **options)
        except Exception:  # an error here would fail the call that the script has made
            pass
        return original(*arguments, **options)

    function = getattr(module, name)
    setattr(module, name, watched := Replacement(function, call, module.__name__))
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        able.update([watched] if function in able else [])
    return watched


def update_pathlib() -> None:
    """Updates the functions that pathlib caches up to Python 3.10, if a .pth file has loaded it."""
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for name, value in list(vars(accessor).items()) if accessor else ():
        if type(value).__name__ in ("builtin_function_or_method", "Replacement"):
            module = io if value.__module__ == "io" else os
            setattr(accessor, name, getattr(module, value.__name__, value))


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_code.co_filename.startswith(_HERE):
        trace = trace.tb_next
    return trace


def _like_importlib(function: Any) -> Any:
    """Gives a function importlib's file name, so that tracebacks and warnings omit its frame."""
    name = machinery.PathFinder.find_spec.__code__.co_filename
    function.__code__ = function.__code__.replace(co_filename=name)
    return function


class Imports:
    def __init__(self, current: Current) -> None:
        self.scanned: set[str] = set()  # directories in which the job has looked for what to import
        self.on_run: Callable[[], None] = lambda: None
        self.on_import: Callable[[], None] = lambda: None
        self._current = current
        self._asking: set[int] = set()  # threads that are in `_takes_new`
        self._script = ""

    def install(self) -> None:
        get_data, get_code, find_spec = _Loader.get_data, _Loader.get_code, _Finder.find_spec

        def pinned_data(loader: Any, path: str) -> bytes:
            is_code = path == loader.path or str(path).endswith(".py")
            source = self._source(path, to_run=True) if is_code else None
            return source.data if source else get_data(loader, path)

        def pinned_code(loader: Any, fullname: str) -> CodeType | None:
            path = loader.get_filename(fullname)
            if (source := self._source(path, to_run=True)) is None:
                return get_code(loader, fullname)
            self.on_import()
            # Not from __pycache__, which holds some version of the file on disk.
            cache = self._cache_of(loader, source)
            if (code := _load(cache, path)) is None:
                code = loader.source_to_code(loader.get_data(path), path)
                _store(cache, code)
            return code

        def pinned_spec(finder: Any, fullname: str, target: Any = None) -> Any:
            return self._spec(finder, fullname, find_spec(finder, fullname, target))

        loader: Any = _Loader
        loader.get_data, loader.get_code = pinned_data, _like_importlib(pinned_code)
        _Finder.find_spec = pinned_spec  # type: ignore[method-assign,assignment]
        builtins.open = io.open = Replacement(io.open, self._open, "io")
        io.open_code = Replacement(io.open_code, self._open_code, "io")
        os.listdir = Replacement(os.listdir, self._listdir, "os")
        os.supports_fd.add(os.listdir)
        sys.path_hooks.append(self._path_hook)
        # Directories that have been removed were looked for before we came.
        for entry, finder in list(sys.path_importer_cache.items()):
            if finder is None:
                del sys.path_importer_cache[entry]
        if sys.argv[:1] not in ([], [""], ["-"], ["-c"], ["-m"]):
            self._script = os.path.abspath(sys.argv[0])

    def real_path(self, path: str) -> str:
        sources = self._current()
        return sources.find(path)[0] if sources else os.path.realpath(path)

    def _source(self, path: Any, *, to_run: bool) -> Source | None:
        path = os.fsdecode(path)
        if is_library(path) or path.startswith(_NOT_THE_JOBS) or not (sources := self._current()):
            return None
        source = sources.get(path, to_run=to_run)
        if source and to_run:
            self.on_run()
        if source and not source.differs and sources.find(path)[0] != os.path.realpath(path):
            source.differs = True  # a link on the way points elsewhere now
        return source

    def _cache_of(self, loader: Any, source: Source) -> str:
        is_plain = type(loader) is _Loader and "source_to_code" not in vars(_Loader)
        if not source.name or not is_plain:
            return ""
        return f"{source.copy}.bytecode/{machinery.MAGIC_NUMBER.hex()}-{sys.flags.optimize}"

    def _spec(self, finder: Any, fullname: str, spec: Any) -> Any:
        """Corrects `spec`, which the disk offers, for files added or removed since the snapshot."""
        within = f"{finder.path}/"
        if (
            is_library(within)
            or within.startswith(_NOT_THE_JOBS)
            or not (sources := self._current())
        ):
            return spec
        name = fullname.rpartition(".")[2]
        if spec is None and not sources.may_keep(finder.path, name):
            return None
        loader = dict(finder._loaders).get(".py")
        origin = spec.origin if spec and spec.loader else None
        if loader is None or (origin and not origin.endswith((".py", ".pyc"))):
            return spec
        base = os.path.join(finder.path, name)
        may_be_new = os.path.abspath(within) in self.scanned
        for path, locations in ((f"{base}/__init__.py", [base]), (f"{base}.py", None)):
            if sources.exists(path, may_be_new=may_be_new) or (
                origin == path and self._takes_new(sources, fullname, base, path)
            ):
                if origin == path:
                    return spec
                return machinery.spec_from_file_location(
                    fullname, path, loader=loader(fullname, path),
                    submodule_search_locations=locations,
                )  # fmt: skip
        if origin and origin.endswith(".pyc"):
            return spec
        if not (sources.had_dir(base) or (spec and not origin)):
            return None
        namespace = type(sys.__spec__)(fullname, None)
        namespace.submodule_search_locations = [base]
        return namespace

    def _takes_new(self, sources: Sources, fullname: str, base: str, path: str) -> bool:
        """Allows a file that was added after the submission, unless it hides another module."""
        if (thread := _thread.get_ident()) in self._asking:
            return False
        self._asking.add(thread)
        try:
            is_old = sources.had_dir(base) or _is_provided(fullname)
        finally:
            self._asking.discard(thread)
        if is_old:
            sources.warn(f"{path} is newer than the job, so the job does not import it. {RESTART}")
        return not is_old

    def _open(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        """Serves `exec(open(...).read())`, tracebacks, and compilers that read source code."""
        file = arguments[0] if arguments else options.get("file", -1)
        mode = arguments[1] if len(arguments) > 1 else options.get("mode", "r")
        is_path = isinstance(file, (str, bytes, os.PathLike))
        is_plain = mode in ("r", "rb", "rt", "br") and len(arguments) < 8
        # Python 3.9's pathlib passes an opener that does nothing special.
        is_plain &= getattr(options.get("opener"), "__name__", "_opener") == "_opener"
        if is_path and is_plain and os.fsdecode(file).endswith(".py"):
            source = self._source(file, to_run=False)
            if source and source.differs:
                options["opener"] = lambda _, flags: os.open(source.copy, flags)
        return original(*arguments, **options)

    def _open_code(self, original: Any, path: str) -> Any:
        """Serves `runpy.run_path`, by which a spawned child runs its parent's script."""
        is_source = isinstance(path, str) and not path.endswith((".pyc", ".pth"))
        source = self._source(path, to_run=path.endswith(".py")) if is_source else None
        return original(source.copy if source else path)

    def _listdir(self, original: Any, /, *arguments: Any, **options: Any) -> Any:
        """Lists a package as it was, since some packages import every module in their directory."""
        is_path = arguments and isinstance(arguments[0], (str, os.PathLike))
        directory = os.fsdecode(arguments[0]) if is_path else ""
        sources = self._current() if directory and not is_library(f"{directory}/") else None
        tree = sources.snapshot.tree(sources.find(directory)[1]) if sources else {}
        if not sources or not is_file(tree.get("__init__.py", "")):
            return original(*arguments, **options)
        is_removed = not os.path.lexists(directory) and not sources.journal.has_written(
            f"{sources.find(directory)[0]}/__init__.py"
        )
        names = [] if is_removed else original(*arguments, **options)
        return [
            name
            for name in dict.fromkeys([*names, *(n for n in tree if is_file(tree[n]))])
            if (name in names and not name.endswith(".py"))
            or sources.exists(
                f"{directory}/{name}", may_be_new=os.path.isdir(f"{directory}/{name}")
            )
        ]

    def _path_hook(self, path: str) -> Any:
        """Handles each new entry of a search path, and the script to run."""
        if os.path.abspath(path) == self._script:
            self._script = ""
            source = self._source(path, to_run=True) if _is_script(path) else None
            if source and source.differs:
                return _Script(path, os.path.dirname(self.real_path(path)), source.data)
        elif not is_library(path) and (sources := self._current()) and sources.had_dir(path):
            return _Finder(path, *machinery._get_supported_file_loaders())  # type: ignore[attr-defined]
        raise ImportError("not a directory of the job's code", path=path)


class _Script:
    """Runs the main script from the snapshot, which Python itself would read from the disk.

    If a path hook accepts the script, Python puts it on `sys.path` and has `runpy` run it. This
    object stands in for `runpy` during that one call, so that the process ends in the usual way.
    """

    __spec__ = None

    def __init__(self, path: str, directory: str, source: bytes) -> None:
        self._path, self._directory, self._source = path, directory, source
        self._runpy = sys.modules.pop("runpy", None)
        sys.modules["runpy"] = self  # type: ignore[assignment]

    def _run_module_as_main(self, *_: object) -> None:
        del sys.modules["runpy"], sys.path_importer_cache[self._path]
        sys.modules.update({"runpy": self._runpy} if self._runpy else {})
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [self._directory]
        main = vars(sys.modules["__main__"])
        main.update(__file__=self._path, __cached__=None)
        main["__loader__"] = _Loader("__main__", self._path)
        try:
            exec(compile(self._source, self._path, "exec", dont_inherit=True), main)
        except BaseException as error:
            error.__traceback__ = _without_our_frames(error.__traceback__)
            raise


def _is_provided(fullname: str) -> bool:
    """Says whether another finder has the module. A directory without code does not count."""
    parent = fullname.rpartition(".")[0]
    path = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
    return any(getattr(each.find_spec(fullname, path), "origin", None) for each in finders)


def _is_script(path: str) -> bool:
    return not path.endswith((".pyc", ".pyz", ".zip", ".pex", ".egg"))


def _load(cache: str, path: str) -> CodeType | None:
    try:
        code: CodeType = marshal.loads(read(cache))
    except (OSError, EOFError, ValueError):
        return None
    _imp._fix_co_filename(code, path)  # type: ignore[attr-defined]
    return code


def _store(cache: str, code: CodeType) -> None:
    try:
        if cache:
            write(cache, marshal.dumps(code))
    except OSError:  # it is only compiled again
        return
