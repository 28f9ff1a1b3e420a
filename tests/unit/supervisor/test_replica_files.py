import asyncio

import pytest

from paceline.supervisor.files.replica_files import write_when_possible


def test_a_write_waits_for_space_and_says_why_but_another_error_is_raised(tmp_path):
    path, said = tmp_path / "file", []
    path.symlink_to("/dev/full")

    def make_space(why):
        said.append(why)
        path.unlink()

    asyncio.run(write_when_possible(lambda: path.write_text("whole"), make_space))
    assert path.read_text() == "whole"
    assert said == ["it cannot write its files: No space left on device"]
    with pytest.raises(IsADirectoryError):
        asyncio.run(write_when_possible(lambda: tmp_path.write_text(""), make_space))
