"""Earlier releases, run from this repository's history."""

import subprocess

from harness import ROOT, TIMEOUT

LAST = "23506ae"
STORED = ROOT / "tests/upgrade/stored"  # see keep.py
WORK = "/WORK"  # in there, for the folder in which the jobs run


class Release:
    def __init__(self, commit, folder):
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, (
            f"this needs the commit {commit}, so a clone with its history: run "
            f"`git fetch --unshallow`. git said: {archive.stderr.decode()}"
        )
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        self.folder, self.package = folder, folder / "src/paceline"

    def __call__(self, user, *arguments):
        """What its command prints. A controller that this starts is of the same release."""
        env = user.env | {"PYTHONPATH": str(self.package.parent)}
        done = subprocess.run(
            user.argv(*arguments),
            env=env,
            cwd=user.folder,
            capture_output=True,
            text=True,
            timeout=2 * TIMEOUT,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def lost(old, new, at=""):
    """The paths of whatever `old` has and `new` does not. `new` may have further fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [p for key in old for p in lost(old[key], new.get(key), f"{at}.{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [p for n, each in enumerate(old) for p in lost(each, new[n], f"{at}[{n}]")]
    return [] if old == new else [f"{at}: {old!r} became {new!r}"]
