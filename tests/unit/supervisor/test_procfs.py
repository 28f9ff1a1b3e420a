"""What the supervisor reads about its processes."""

import subprocess

import pytest

from paceline.supervisor.process import procfs


@pytest.mark.parametrize(
    ("name", "mode", "is_save"),
    [("model.pt", "w", True), ("events", "a", False), ("train.log", "w", False)],
)
def test_a_log_does_not_count_as_a_save(tmp_path, name, mode, is_save):
    with (
        open(tmp_path / name, mode) as file,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()]) as writer,
    ):
        assert procfs.is_writing(writer.pid, 600) == is_save
