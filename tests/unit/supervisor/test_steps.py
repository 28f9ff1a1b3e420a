"""Steps, as they are found in what scripts and frameworks print."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.supervisor.progress import parser
from paceline.supervisor.progress.parser import StepCounter

BAR = "━" * 20


def bar(step, total, label="", rate="9.50it/s", end=""):
    head = f"{label}: " if label else ""
    return f"{head}{100 * step // total:3}%|██▍   | {step}/{total} [00:01<00:08, {rate}{end}]"


def counted(lines, counter=None):
    counter = counter or StepCounter()
    return [count for line in lines if (count := counter.add(parser.read(line)))]


def last(lines, counter=None):
    count = counted(lines, counter)[-1]
    return count.step, count.total


@pytest.mark.parametrize(
    ("line", "step", "total"),
    [
        ("step 12/100", 12, 100),
        ("Step 12 of 100: done", 12, 100),
        ("rank 3 of 4: step 12, loss 0.5", 12, None),
        ("2026-01-02 10:00:01 INFO [test.py:40] iter=1,200 lr=1e-4", 1200, None),
        ("iter 10: loss 3.1, time 40.2ms, mfu 12.5%", 10, None),
        ("step 250: train loss 1.9, val loss 2.0", 250, None),
        ('{"step": 7, "loss": 0.25}', 7, None),
        ("epoch=0/micro_step=40/global_step=10, RunningAvgSamplesPerSec=3.1", 10, None),
        ("INFO:tensorflow:loss = 0.3, step = 100 (1.2 sec)", 100, None),
        (" [2026-01-02 10:00:01] iteration   20/  500 | consumed samples: 80 |", 20, 500),
        ("\x1b[31mstep: 3 \x1b[32mloss:  7.1  \x1b[33mmemory: 1GiB(1.6%)", 3, None),
        ("Iter(train) [  50/80000]  lr: 1e-2  eta: 4:01:02", 50, 80000),
        ("Epoch [2/10], Step [100/600], Loss: 0.3", 700, 6000),
        ("Epoch: [0][ 10/5005]\tTime 0.3 (0.4)\tLoss 6.9e+00", 10, None),
        ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 2.3", 640, None),
        ("Epoch 3/10 - loss: 0.4 - val_loss: 0.5", 3, 10),
        ("[12]\ttrain-rmse:0.31\teval-rmse:0.35", 12, None),
        (bar(12, 100), 12, 100),
        (bar(12, 100, "Steps", "1.20s/it", ", lr=0.1"), 12, 100),
        ("Training: 12it [00:01, 9.5it/s]", 12, None),
        (bar(5, 20, "Epoch 2", end=", v_num=0"), 45, None),
        (f"Epoch 1/2  {BAR} 5/20 0:00:01 • 0:00:02 9.9it/s v_num: 0.000", 25, 60),
        (f"\x1b[1m 5/20\x1b[0m \x1b[32m{BAR}\x1b[0m \x1b[1m1s\x1b[0m 9ms/step - loss: 0.3", 5, 20),
        (" 5/20 [======>.......] - ETA: 1s - loss: 0.3", 5, 20),
    ],
)
def test_a_step_is_found_in_a_common_line(line, step, total):
    assert last([line]) == (step, total)


@pytest.mark.parametrize(
    "line",
    [
        bar(3, 10, "Validation DataLoader 0"),
        bar(1, 2, "Sanity Checking DataLoader 0"),
        bar(3, 10, "Epoch 3 (eval)", end=", loss=0.3"),
        bar(1, 2, "Loading checkpoint shards"),
        bar(1, 3, "Fetching 3 files"),
        bar(100, 900, "Map", "5000.1 examples/s"),
        bar(100, 900, "Generating train split", "5000.1 examples/s"),
        bar(0, 100, rate="?it/s"),
        "model.safetensors:  10%|█   | 10.5M/100M [00:01<00:08, 9.9MB/s]",
        " 10%|█   | 1048576/9912422 [00:01<00:08, 990000.1B/s]",
        f"11490434/11490434 {BAR} 0s 0us/step",
        " validation loss at iteration 100 | lm loss value: 3.1 |",
        "Evaluating iter 10/100",
        "Epoch(val) [1][ 50/196]  eta: 0:00:09",
        "step 3/10 validation loss 0.4",
        "resuming from step 50",
        "saved the checkpoint of step 50",
        "max_step=100 warmup_step: 10 steps: 3 --step 5 step_size=2 batch 64",
        "time per step: 12 ms; step 0.25; step 12ms; step 10:01",
        "RuntimeError: boom at step 7",
        "Epoch 3/10",
    ],
)
def test_other_counting_does_not_pass_for_training(line):
    assert counted([line]) == []


def test_hugging_faces_unlabelled_evaluation_bars_are_left_out():
    lines = [bar(0, 50, rate="?it/s"), bar(1, 50)]
    lines += [bar(n, 8) + up for n in range(1, 9) for up in ("", "\x1b[A")][1:]
    lines += [bar(30, 50), "{'loss': '0.61', 'learning_rate': '1e-05', 'epoch': '1'}", bar(50, 50)]
    lines += [bar(n, 8) for n in range(1, 9)]
    counts = counted(lines)
    assert [(c.step, c.total) for c in counts] == [(1, 50), (30, 50), (30, 50), (50, 50)]
    assert counts[-1].metrics == {"loss": 0.61}


def test_keras_is_counted_over_its_epochs_and_not_when_it_evaluates():
    def epoch(total):
        return [f"{n}/{total} {BAR} 0s 9ms/step - loss: 0.3" for n in (1, 2, 3, total)]

    assert last(["Epoch 1/3", *epoch(20), "Epoch 2/3", *epoch(20)[:2]]) == (22, 60)
    assert last(["Epoch 3/3", *epoch(20), *epoch(5)]) == (60, 60)


def test_lightning_is_counted_through_its_resets_and_validations():
    def draw(step, epoch):
        return bar(step, 20, f"Epoch {epoch}", "9.5it/s" if step else "?it/s", ", v_num=0")

    lines = [draw(0, 0), draw(7, 0), draw(20, 0), bar(4, 4, "Validation DataLoader 0")]
    lines += [draw(20, 0), draw(0, 0), draw(0, 1), draw(3, 1)]
    assert [count.step for count in counted(lines)] == [7, 20, 20, 20, 20, 23]


@pytest.mark.parametrize(
    "before",
    [["step: 5000"], [bar(n, 900) for n in (1, 450, 900)], ["Step 1/2: data", "Step 2/2: model"]],
)
def test_what_counted_before_the_training_gives_way_to_it(before):
    counter = StepCounter()
    assert last([*before, *(f"step {n} loss 0.5" for n in (1, 2, 3))], counter) == (3, None)
    assert counter.false_starts == 1


def test_one_stray_number_is_got_over():
    lines = [f"step {n} loss 0.5" for n in (1, 2, 90000, 3, 4, 5, 6)]
    assert last(lines) == (6, None)


def test_steps_that_run_on_through_epochs_are_not_multiplied_also_after_a_restart():
    counter = StepCounter()
    assert last(["epoch 1/4 step 90/400", "epoch 2/4 step 110/400"], counter) == (110, 400)
    counter.restart()
    assert last(["epoch 3/4 step 210/400"], counter) == (210, 400)


def test_epochs_of_unknown_length_are_learned_and_so_is_their_first_number():
    counter = StepCounter()
    assert last([f"epoch {e} iter {n}" for e in (0, 1) for n in (10, 20, 30)], counter)[0] == 60
    counter.restart()
    assert last(["epoch 2 iter 10"], counter)[0] == 70


def test_epochs_with_no_number_add_up_but_cannot_be_compared_between_rounds():
    counts = counted([bar(n, 10) for n in (5, 10, 1, 5)])
    assert [(c.step, c.anchored) for c in counts[1:3]] == [(10, True), (11, False)]


def test_a_pattern_names_the_step_the_total_and_metrics():
    pattern = re.compile(r"seen (\d[\d,]*) of (?P<total>\d+), ppl (?P<ppl>\S+) acc (?P<acc>\S+)")
    reading = parser.read_with_pattern(pattern, "seen 1,200 of 5000, ppl 12.5 acc nan")
    assert (reading.step, reading.total, reading.metrics) == (1200, 5000, {"ppl": 12.5})
    assert parser.read_with_pattern(re.compile(r"at (\S+)"), "at home") is None


_WORDS = [
    "step ",
    "epoch ",
    "loss ",
    "/",
    "0",
    "1",
    "7",
    "9" * 15,
    " ",
    "[",
    "]",
    "|",
    "it/s",
    "nan",
]
_LINES = st.lists(st.sampled_from([*_WORDS, bar(3, 9), bar(0, 1, "Epoch")])).map("".join)


@given(st.lists(_LINES | st.text(), max_size=12))
def test_any_output_gives_counts_that_make_sense(lines):
    for count in counted(lines):
        assert 0 <= count.step <= (count.total or parser.MAX_STEP) <= parser.MAX_STEP
