"""The supervisor's bundle, and the init container's program that hands it and the code to a pod."""

import io
import os
import platform
import stat
import subprocess
import sys
import tarfile

import pytest

from paceline.installation import bundle, inject

PROBE = """
import importlib, importlib.machinery, pkgutil, sys
importlib.machinery.SourceFileLoader.source_to_code = lambda *_: sys.exit("compiled afresh")
sys.path.append(sys.argv[1] + "/src")
import paceline.supervisor as package
for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
    if "__main__" not in module.name and ".inside." not in module.name:
        importlib.import_module(module.name)
import ctypes, datetime, hashlib, random, ssl
assert "bücher".encode("idna") == b"xn--bcher-kva"
ctypes.CDLL("libgcc_s.so.1")
print(*(line.split()[-1] for line in open("/proc/self/maps") if ".so" in line), sep="\\n")
print(*(getattr(module, "__file__", None) or "" for module in sys.modules.values()), sep="\\n")
"""


@pytest.fixture(autouse=True)
def strict_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def archive(path, *members):
    """Each member is a name, and then its text or what else its header says."""
    with tarfile.open(path, "w:gz") as packed:
        for name, content in members:
            header = tarfile.TarInfo(name)
            fields = content if isinstance(content, dict) else {"text": content}
            data = fields.pop("text", "").encode()
            for field, value in {"size": len(data), "mode": 0o600, **fields}.items():
                setattr(header, field, value)
            packed.addfile(header, io.BytesIO(data))
    return path


def link(target, kind=tarfile.SYMTYPE):
    return {"type": kind, "linkname": str(target)}


def unpack(packed, workdir):
    command = [sys.executable, "-m", "paceline.installation.inject", "-", packed, workdir]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="images are built on glibc")
def test_a_copied_bundle_runs_the_supervisor_with_nothing_from_outside_it(tmp_path):
    made, copy = tmp_path / "made", tmp_path / "copy"
    bundle.add_interpreter(made)
    bundle.add_supervisor(made)
    copy.mkdir()
    for _ in range(2):
        inject.copy_bundle(str(made), str(copy))

    python = [copy / "lib/ld.so", "--library-path", copy / "lib", copy / "bin/python"]
    # Where the interpreter was built with a fixed path to its library, that path is not in a pod.
    python[1:1] = ["--inhibit-rpath", ""]
    used = subprocess.check_output(
        [*python, "-I", "-S", "-B", "-c", PROBE, copy], text=True
    ).split()
    assert any("libssl" in path for path in used)
    assert [path for path in used if not path.startswith(str(copy))] == []
    assert all(mode(path) & 0o006 == 0o004 for path in copy.rglob("*"))
    assert mode(copy / "lib/ld.so") == mode(copy / "lib") == 0o755


def test_code_is_unpacked_for_any_user_and_can_be_unpacked_again(tmp_path):
    packed = archive(
        tmp_path / "code.tar.gz",
        ("./", {"type": tarfile.DIRTYPE}),
        ("./models/deep/net.py", "layers = 3"),
        ("run.sh", {"text": "true", "mode": 0o4700}),
        ("latest.py", link("models/deep/net.py")),
        ("same.sh", link("run.sh", tarfile.LNKTYPE)),
    )
    workdir = tmp_path / "work"
    for _ in range(2):
        assert unpack(packed, workdir).stderr == ""
    assert (workdir / "latest.py").read_text() == "layers = 3"
    assert (workdir / "same.sh").read_text() == "true"
    assert [mode(workdir / name) for name in ("models", "models/deep/net.py", "run.sh")] == [
        0o777,
        0o666,
        0o777,
    ]


@pytest.mark.parametrize(
    ("members", "said"),
    [
        (lambda outside: [("../outside/file", "new")], "outside the working directory"),
        (lambda outside: [(f"{outside}/file", "new")], "outside the working directory"),
        (lambda outside: [("way", link(outside)), ("way/file", "new")], "behind a symbolic link"),
        (lambda outside: [("file", link(outside / "file", tarfile.LNKTYPE))], "not a valid"),
        (lambda outside: [("pipe", {"type": tarfile.FIFOTYPE})], "not a file, directory or link"),
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(tmp_path, members, said):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("old")
    refused = unpack(archive(tmp_path / "code.tar.gz", *members(outside)), tmp_path / "work")
    assert refused.returncode == 2
    assert said in refused.stderr
    assert (outside / "file").read_text() == "old"


def test_a_file_replaces_a_link_of_its_name_instead_of_following_it(tmp_path):
    (tmp_path / "outside").write_text("old")
    packed = archive(tmp_path / "code.tar.gz", ("file", link("../outside")), ("file", "new"))
    assert unpack(packed, tmp_path / "work").returncode == 0
    assert (tmp_path / "work/file").read_text() == "new"
    assert (tmp_path / "outside").read_text() == "old"


def test_a_damaged_archive_is_named(tmp_path):
    packed = archive(tmp_path / "code.tar.gz", ("file", os.urandom(50_000).hex()))
    packed.write_bytes(packed.read_bytes()[:20_000])
    refused = unpack(packed, tmp_path / "work")
    assert refused.returncode == 2
    assert refused.stderr.startswith(f"error: {packed} is not a valid .tar.gz")
