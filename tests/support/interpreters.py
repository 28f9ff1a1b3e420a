"""Finds the versions of Python that a job may use. `make pythons` installs them."""

import functools
import subprocess

import pytest

from harness import ROOT

VERSIONS = ("3.9", "3.10", "3.11", "3.12", "3.13", "3.14")


@functools.cache
def python(version=VERSIONS[0]):
    """Returns an interpreter that has no Paceline. Skips the test if there is none."""
    found = subprocess.run([ROOT / "tools/find-python", version], capture_output=True, text=True)
    if found.returncode:
        pytest.skip(f"needs Python {version}: run `make pythons`")
    return found.stdout.strip()
