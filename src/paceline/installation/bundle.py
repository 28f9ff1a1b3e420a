"""Usage: bundle.py interpreter|supervisor ROOT.  Makes the supervisor's bundle, at image build.

The bundle runs in any Linux image, even one without Python or with another C library:

    ROOT/lib/ld.so --library-path ROOT/lib ROOT/bin/python -I -S -B SCRIPT

Its two parts are made apart so that they can be in different layers. This file is run before the
rest of the package is there, so it imports only the standard library.
"""

import compileall
import fnmatch
import importlib.util
import marshal
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from py_compile import PycInvalidationMode

# Every pod copies the bundle, so it goes without what is large or brings more libraries.
_UNWANTED_MODULES = [
    "__pycache__", "__phello__", "_pyrepl", "config-*", "curses", "dbm", "dist-packages",
    "distutils", "doctest.py", "ensurepip", "idlelib", "lib2to3", "pydoc*", "site-packages",
    "sitecustomize.py", "sqlite3", "test", "tkinter", "turtle*", "unittest", "venv", "wsgiref",
    "xmlrpc",
]  # fmt: skip
_UNWANTED_EXTENSIONS = [
    "_crypt.*", "_ctypes_test.*", "_curses*", "_dbm.*", "_gdbm.*", "_sqlite3.*", "_test*",
    "_tkinter.*", "_xx*", "nis.*", "ossaudiodev.*", "readline.*", "xx*",
]  # fmt: skip
# glibc opens these as it runs, so no binary names them. Without the first, a process that exits
# while a daemon thread is alive crashes. The others resolve names before glibc 2.34.
_OPENED_LATE = ["libgcc_s.so.1", "libnss_dns.so.2", "libnss_files.so.2"]

_SELF_TEST = """
import asyncio, ctypes, encodings.idna, fcntl, hashlib, resource, ssl, sys, termios
sys.path.append(sys.argv[1])
import paceline.supervisor.main
"""


def add_interpreter(root: Path) -> None:
    """The running Python, with its loader, its shared libraries and its standard library."""
    python = Path(sys.executable).resolve()
    stdlib = Path(os.__file__).parent
    major, minor = sys.version_info[:2]
    # Python finds its home by these two, so the second must exist even where it stays empty.
    archive = root / sys.platlibdir / f"python{major}{minor}.zip"
    dynload = root / sys.platlibdir / stdlib.name / "lib-dynload"
    dynload.mkdir(parents=True, exist_ok=True)

    extensions = [
        path
        for path in sorted((stdlib / "lib-dynload").glob("*.so"))
        if not _matches(path.name, _UNWANTED_EXTENSIONS)
    ]
    _copy(python, root / "bin" / "python")
    for extension in extensions:
        _copy(extension, dynload / extension.name)
    for name, library in _libraries([python, *extensions]).items():
        _copy(library, root / "lib" / name)
    _zip_compiled(stdlib, archive)


def add_supervisor(root: Path) -> None:
    """As source too, because the job's own interpreter runs a part of it, and all of `train`."""
    ours, package = Path(__file__).parent.parent, root / "src" / "paceline"
    for part in ("protocol", "supervisor", "train"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ours / part, package / part, ignore=ignore, dirs_exist_ok=True)
    shutil.copy(ours / "__init__.py", package)
    # Bytecode that was checked against a timestamp would go stale as soon as it was copied.
    mode = PycInvalidationMode.UNCHECKED_HASH
    if not compileall.compile_dir(package, quiet=1, force=True, invalidation_mode=mode):
        sys.exit("error: the supervisor does not compile")
    python = [f"{root}/lib/ld.so", "--library-path", f"{root}/lib", f"{root}/bin/python"]
    if subprocess.run([*python, "-I", "-S", "-B", "-c", _SELF_TEST, package.parent]).returncode:
        sys.exit("error: the bundled interpreter cannot run the supervisor")


def _libraries(binaries: list[Path]) -> dict[str, Path]:
    """What the binaries load, by the name under which the loader looks for each."""
    listing = subprocess.run(
        ["ldd", *binaries],
        env={**os.environ, "LD_PRELOAD": " ".join(_OPENED_LATE)},
        capture_output=True,
        text=True,
    ).stdout
    found = {name: Path(path) for name, path in re.findall(r"(\S+) => (/.*) \(0x", listing)}
    loader = re.search(r"^\s+(/.*) \(0x", listing, re.MULTILINE)
    if loader is None:
        sys.exit(f"error: {binaries[0]} is not dynamically linked against glibc")
    if missing := {*re.findall(r"(\S+) => not found", listing), _OPENED_LATE[0]} - set(found):
        sys.exit(f"error: the base image lacks {', '.join(sorted(missing))}")
    return {**found, "ld.so": Path(loader[1])}


def _zip_compiled(stdlib: Path, archive: Path) -> None:
    """One file copies faster than a thousand, and uncompressed it imports as fast as they do."""
    header = importlib.util.MAGIC_NUMBER + bytes(12)  # with no source, no stamp is ever compared
    with zipfile.ZipFile(archive, "w") as packed:
        for parent, subdirs, files in os.walk(stdlib):
            subdirs[:] = sorted(name for name in subdirs if not _matches(name, _UNWANTED_MODULES))
            for name in sorted(files):
                if name.endswith(".py") and not _matches(name, _UNWANTED_MODULES):
                    source = Path(parent, name)
                    inside = str(source.relative_to(stdlib))
                    code = compile(source.read_bytes(), inside, "exec", dont_inherit=True)
                    packed.writestr(zipfile.ZipInfo(inside + "c"), header + marshal.dumps(code))


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["interpreter", root]:
            add_interpreter(Path(root).absolute())
        case ["supervisor", root]:
            add_supervisor(Path(root).absolute())
        case _:
            sys.exit("usage: bundle.py interpreter|supervisor ROOT")
