"""What `make dist` builds, installed far from the checkout and used by someone who is not root."""

import email
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from harness import ROOT, TIMEOUT, until
from paceline import __version__

WHEEL = ROOT / f"dist/paceline-{__version__}-py3-none-any.whl"
SDIST = ROOT / f"dist/paceline-{__version__}.tar.gz"
NOBODY = 65534
AS_USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
VERSION = "{}.{}".format(*sys.version_info)
STEPS = 200


def checked(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sources():
    listed = checked("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    return {name for name in listed.split("\0") if (ROOT / name).is_file()}


def package_in(folder):
    """Also what git ignores, since a build would silently leave that out."""
    files = (p for p in (folder / "paceline").rglob("*") if "__pycache__" not in p.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files if path.is_file()}


def the_user_can(*argv):
    try:
        return subprocess.run(argv, cwd="/", capture_output=True, **AS_USER).returncode == 0
    except OSError:
        return False


class Site:
    """The user's own folder, with environments that borrow nothing they cannot read."""

    def __init__(self, folder):
        self.folder, self.libraries = folder, folder / "libraries"
        # Ours may lie in root's home.
        candidates = [os.path.realpath(sys.executable), f"/usr/bin/python{VERSION}"]
        usable = [python for python in candidates if the_user_can(python, "-c", "import venv")]
        assert usable, f"only root can run Python {VERSION}: install one in /usr, or do not be root"
        self.python = usable[0]
        self.libraries.mkdir()
        ours = Path(sysconfig.get_path("purelib"))
        is_open = the_user_can("ls", ours / "torch")
        for entry in ours.iterdir():
            if "paceline" in entry.name or entry.suffix == ".pth":
                continue
            if is_open:
                (self.libraries / entry.name).symlink_to(entry)
            elif subprocess.run(
                ["cp", "-al", entry, self.libraries], capture_output=True
            ).returncode:
                shutil.rmtree(self.libraries / entry.name, ignore_errors=True)
                checked("cp", "-a", entry, self.libraries)  # it is on another file system

    def environment(self, name, *, torch, install=None):
        place = self.folder / name
        checked(self.python, "-m", "venv", "--without-pip", place)
        if torch == "on its path":  # as one that is built from source is
            (packages_of(place) / "libraries.pth").write_text(f"{self.libraries}\n")
        for entry in self.libraries.iterdir() if torch == "installed" else ():
            if entry.name != "__pycache__":
                (packages_of(place) / entry.name).symlink_to(entry)
        if install:
            pip = [sys.executable, "-m", "pip", "--python", place / "bin/python", "install"]
            checked(*pip, "--no-compile", "-c", ROOT / "constraints.txt", install, cwd=self.folder)
        return self.give(place)

    def give(self, path):
        if AS_USER:
            checked("chown", "-RPh", f"{NOBODY}:{NOBODY}", path)
        return path


def packages_of(environment):
    return environment / f"lib/python{VERSION}/site-packages"


@pytest.fixture(scope="module")
def site():
    # Not pytest's folder, which only its owner can enter.
    with tempfile.TemporaryDirectory(prefix="paceline-package-") as folder:
        os.chmod(folder, 0o755)
        yield Site(Path(folder))


def run_the_main_job(site, *environments):
    """Trains on digits, and kills a rank on the way."""
    home = site.folder / f"home-{environments[0].name}"
    shutil.copytree(ROOT / "examples/digits", home / "digits", ignore=lambda *_: ["out"])
    manifest = home / "digits/job.yaml"
    manifest.write_text(manifest.read_text().replace('"3000"', f'"{STEPS}"'))
    site.give(home)
    path = os.pathsep.join([*(str(each / "bin") for each in environments), "/usr/bin", "/bin"])
    env = {"HOME": str(home), "PATH": path, "RES_OPTIONS": "attempts:0"}

    def paceline(*arguments):
        options = {"env": env, "cwd": manifest.parent, "timeout": 2 * TIMEOUT, **AS_USER}
        return checked("paceline", *arguments, **options)

    assert __version__ in paceline("--version")
    paceline("apply", "-f", "job.yaml")
    try:
        log = manifest.parent / "out/steps.log"
        until(lambda: log.exists() and log.read_text(), lambda: paceline("logs", "digits"))
        os.kill(int(log.read_text().split()[1]), signal.SIGKILL)
        paceline("wait", "digits")
        assert log.stat().st_uid != 0
        status = json.loads(paceline("get", "digits", "-o", "json"))["status"]
        assert (status["round"], status["counts"]["failures"]) == (2, 1)
        assert float(re.search(r"held-out digits: (\S+)", paceline("logs", "digits"))[1]) > 0.85
    finally:
        paceline("delete", "digits", "--force")
        paceline("controller", "stop")


def test_the_archives_hold_everything_and_the_licence():
    with zipfile.ZipFile(WHEEL) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist()}
    about = f"paceline-{__version__}.dist-info/"
    assert {n: b for n, b in files.items() if not n.startswith(about)} == package_in(ROOT / "src")
    assert b"Apache License\n" in files[about + "licenses/LICENSE"]
    assert email.message_from_bytes(files[about + "METADATA"])["License-Expression"] == "Apache-2.0"
    with tarfile.open(SDIST) as sdist:
        assert {name.partition("/")[2] for name in sdist.getnames()} == sources() | {"PKG-INFO"}


@pytest.mark.slow
def test_the_wheel_runs_a_job_whose_pytorch_is_in_another_environment(site):
    ours = site.environment("wheel", torch=None, install=WHEEL)
    theirs = site.environment("torch", torch="on its path")
    assert not the_user_can(ours / "bin/python", "-c", "import torch")
    assert not the_user_can(theirs / "bin/python", "-c", "import paceline")
    # With only the dependencies that the wheel names.
    for module in ("cli.main", "backends.kubernetes.operator", "client.kubernetes.client"):
        checked(ours / "bin/python", "-c", f"import paceline.{module}", cwd="/", **AS_USER)
    run_the_main_job(site, theirs, ours)


def test_a_git_url_installs_the_same_files_and_runs_a_job_beside_pytorch(site):
    repository = site.folder / "repository"  # of the working tree, committed or not
    for name in sources():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        checked(*git, *arguments)
    both = site.environment("git", torch="installed", install=f"git+file://{repository}")
    shutil.rmtree(repository)
    assert package_in(packages_of(both)) == package_in(ROOT / "src")
    run_the_main_job(site, both)
