"""The files that running supervisors and stored pod specs name by path."""

from pathlib import Path

import pytest

from paceline.supervisor.paths import SUPERVISOR_DIR

STARTED_BY_THE_LAST_RELEASE = [
    "__main__.py",
    "standin.py",
    "relay/standin.py",
    "inside/boot.py",
    "inside/torch_store.py",
    "inside/translate.py",
]


@pytest.mark.parametrize("name", STARTED_BY_THE_LAST_RELEASE)
def test_an_upgrade_keeps_the_files_that_a_running_job_starts(name):
    assert Path(SUPERVISOR_DIR, name).is_file()
