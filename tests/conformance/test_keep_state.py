"""keepState without a Trainer. `frameworks/test_keep_state.py` has the Trainers."""

from harness import manifest


def test_a_script_without_a_trainer_is_not_retried_and_is_told_why(user):
    command = ["sh", "-c", "cd /; echo saves in $PACELINE_KEEP_STATE; exit 3"]
    job = manifest(command=command, spec={"runPolicy": {}})
    done = user.run(job, flags=["--keep-state", "kept/$(PACELINE_JOB)"], code=3)
    assert f"saves in {user.folder}/kept/job" in done.stdout
    assert "keepState has saved nothing" in user("logs", "job").stdout
    status = user.status()
    assert status["round"] == 1 and "no Lightning or Hugging Face Trainer" in status["message"]
