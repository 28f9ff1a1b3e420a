"""Unchanged Lightning and Hugging Face scripts with keepState, through faults."""

import json
import shutil
import subprocess

import pytest

from harness import ROOT, SCRIPTS, manifest

# These libraries take long to import. `conformance/test_keep_state.py` covers each back end.
pytestmark = pytest.mark.local
CASES = ["killed", "accumulated", "own_resume", "hung", "two_trainings", "changed_weights"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        ("lightning.pytorch", [*CASES, "three_ranks", "own_callback"]),
        ("pytorch_lightning", ["alone", "workers"]),
        ("transformers", [*CASES, "alone", "workers", "resized", "own_callback"]),
    ],
)
def test_a_run_with_faults_repeats_no_finished_step_and_equals_an_undisturbed_run(
    user, kind, cases
):
    done = subprocess.run(
        [user.use("trainers") / "bin/python", SCRIPTS / "keep_state_cases.py", kind, *cases],
        env=user.env | {"PYTHONPATH": f"{ROOT}/src:{ROOT}/tests/support", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("passed") == len(cases), done.stdout + done.stderr[-8000:]


@pytest.mark.parametrize(
    ("kind", "line", "warm"),
    [
        ("lightning.pytorch", "", True),
        ("transformers", "cd inner && python -m torch.distributed.run --nproc-per-node 2", False),
    ],
)
def test_a_job_is_retried_and_resumes_at_the_step_of_the_fault(user, kind, line, warm):
    user.use("trainers")
    fault = user.write("inner/fault" if line else "fault", json.dumps([0, "forward", 6, "SIGKILL"]))
    shutil.copy(SCRIPTS / "stock_trainers.py", fault.parent)
    command = ["bash", "-c", f"{line} stock_trainers.py {kind}"]
    role = {"command": command} if line else {"command": ["python", "stock_trainers.py", kind]}
    job = manifest(**role, processes=2, spec={"warmStart": warm, "runPolicy": {}})
    user.run(job, flags=["--keep-state", "kept"])
    printed = user("logs", "job").stdout
    assert user.status()["counts"]["failures"] == 1
    assert f"step 5 is saved in {user.folder}/kept/training-1/" in printed, printed
    assert "imported again" not in printed and "has saved nothing" not in printed, printed
    batches = [json.loads(each) for each in fault.with_name("batches").read_text().splitlines()]
    assert [step for _, rank, step, _ in batches if not rank] == [*range(1, 7), *range(6, 19)]
    kept = [at for round_, _, step, ids in batches if (round_, step) != (1, 6) for at in ids]
    assert sorted(kept) == sorted([*range(36)] * 2)
