"""The sampler, for any sequence of sizes."""

from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from paceline import train


def as_rank(rank, size):
    return mock.patch("paceline.train.sampler.rank_and_size", lambda: (rank, size))


@settings(phases=[Phase.generate], max_examples=60)
@given(
    samples=st.sampled_from([7, 13, 24]),
    batch=st.integers(1, 7),
    rounds=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), max_size=5),
    drop_last=st.booleans(),
)
def test_batches_and_their_weights_are_those_of_one_rank(samples, batch, rounds, drop_last):
    def make():
        return train.Sampler(samples, batch, seed=3, drop_last=drop_last)

    alone = make()
    expected = [sorted(each) for _ in alone.epochs(3) for each in alone]
    first = [sample for each in expected[: len(alone)] for sample in each]
    assert len(set(first)) == len(first) == samples - samples % batch * drop_last

    found, position = [], make().state_dict()
    for size, steps in [*rounds, (2, len(expected))]:
        shares = []
        for rank in range(size):
            sampler, taken = make(), []
            sampler.load_state_dict(position)
            with as_rank(rank, size):
                for _ in sampler.epochs(3):
                    for share in list(sampler)[: steps - len(taken)]:  # all fetched ahead
                        taken.append((share, sampler.weight))
                        sampler._advance()
                    if len(taken) == steps:
                        break
            shares.append(taken)
        position = sampler.state_dict()
        for step in zip(*shares, strict=True):
            found.append(sorted(sample for share, weight in step if weight for sample in share))
            mean = sum(weight * sum(share) / len(share) for share, weight in step) / size
            assert mean == pytest.approx(sum(found[-1]) / len(found[-1]))
    assert found == expected


def test_a_loop_that_counts_only_steps_moves_on_from_epoch_to_epoch():
    sampler, seen = train.Sampler(3, 2, shuffle=False), []
    while len(seen) < 4:
        for batch in sampler:
            seen.append((sampler.epoch, batch))
            sampler._advance()
    assert seen == [(0, [0, 1]), (0, [2]), (1, [0, 1]), (1, [2])]


def test_a_script_that_does_not_commit_each_batch_is_warned(capsys, monkeypatch):
    monkeypatch.setattr("paceline.train.messages._logged", set())
    for every, is_warned in [(1, False), (2, True)]:
        sampler = train.Sampler(8, 1)
        for _ in sampler.epochs(2):
            for _ in list(sampler)[::every]:
                sampler._advance()
        assert ("commit once for each batch" in capsys.readouterr().err) == is_warned


def test_a_loop_from_epoch_0_repeats_no_sample_and_is_warned(capsys):
    sampler, seen = train.Sampler(3, 2, shuffle=False), []
    sampler.load_state_dict(sampler.state_dict() | {"epoch": 1, "done": 2})
    for epoch in range(3):
        sampler.set_epoch(epoch)
        seen.append(list(sampler))
    assert seen == [[], [[2]], [[0, 1], [2]]]
    assert "use sampler.epochs(N)" in capsys.readouterr().err
