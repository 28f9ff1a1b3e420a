"""`Shards` in a script that Paceline does not run."""

import pytest

from paceline.train.shards import Shards


def test_ranks_take_fixed_parts_that_cover_every_pass(monkeypatch):
    taken, savers = [], []
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "3")
        shards = Shards(range(23), size=5, passes=2)
        taken += [(shards.current_pass, row) for shard in shards for row in shard]
        savers += [rank] if shards.may_save() else []
    assert sorted(taken) == [(number, row) for number in (1, 2) for row in range(23)]
    assert savers == [0]


def test_files_are_found_by_pattern_or_folder_in_order(tmp_path):
    (folder := tmp_path / "[data]").mkdir()
    files = [folder / name for name in ("a.txt", "b.txt", "c.log")]
    for file in reversed(files):
        file.touch()
    assert list(Shards(folder)) == list(map(str, files))
    assert list(Shards(f"{tmp_path}/**/*.txt", size=5)) == [list(map(str, files[:2]))]


def test_a_failing_shard_is_tried_again_and_then_discarded_aloud(capsys):
    seen = []
    for name in (shards := Shards(["good", "bad", "fine"], max_failures=1)):
        seen.append(name)
        if name == "bad":
            shards.fail(ValueError("it is torn"))
    assert seen == ["good", "bad", "bad", "fine"]
    assert "shard 1 (bad) is discarded from pass 1: it is torn" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        ("nowhere/*.txt", {}, "no file matches nowhere"),
        ([], {}, "data is empty"),
        ({"a", "b"}, {}, "a set has none"),
        (iter("ab"), {}, "must have an order"),
        ([1], {"size": 0}, "size must be a whole number of at least 1"),
        ([1], {"passes": "2"}, "passes must be a whole number"),
        ([1], {"timeout": float("nan")}, "timeout must be a number above 0"),
        ([1], {"name": "a b"}, "name must be 1 to 40"),
    ],
)
def test_wrong_arguments_are_named(data, options, said):
    with pytest.raises((OSError, TypeError, ValueError), match=said):
        Shards(data, **options)
