"""What a framework prints after an error must not be taken for the error."""

import pytest

from paceline.diagnosis.exits import Blame, describe, diagnose
from paceline.protocol.messages import Exit

PADDLE_ABORTS = """

--------------------------------------
C++ Traceback (most recent call last):
--------------------------------------
0   paddle::Function()

----------------------
Error Message Summary:
----------------------
FatalError: `Process abort signal` is detected by the operating system.
  [TimeInfo: ...]
  [SignalInfo: ...]
"""
TRACKER_IS_FREED = """
Exception ignored in: <function RabitTracker.__del__ at 0x1>
Traceback (most recent call last):
  File "tracker.py", line 1, in __del__
xgboost.core.XGBoostError: result.cc:83:

- [tracker.cc:306]: Failed to accept connection.
"""


@pytest.mark.parametrize(
    ("error", "aftermath", "verdict"),
    [
        ("what():  Connection reset by peer", PADDLE_ABORTS, Blame.SECONDARY),
        ("what():  (Fatal) Pull dense failed more than 20 times.", PADDLE_ABORTS, Blame.SECONDARY),
        ("what():  std::bad_alloc", PADDLE_ABORTS, Blame.OWN_ERROR),
        (
            "XGBoostError: result.cc:83:\n\n- Poll error condition",
            TRACKER_IS_FREED,
            Blame.SECONDARY,
        ),
        ("ValueError: no such column", TRACKER_IS_FREED, Blame.OWN_ERROR),
    ],
)
def test_an_exit_is_judged_by_the_error_and_not_by_its_aftermath(error, aftermath, verdict):
    exit_ = Exit(0, 1, 0, tail=error + aftermath)
    assert diagnose(exit_).blame is verdict
    assert describe(exit_, "worker-0").endswith(error.partition("\n")[0])
