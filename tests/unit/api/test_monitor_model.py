import pytest

from paceline.api.model import load
from paceline.api.monitor import Monitor
from paceline.errors import FieldError


@pytest.mark.parametrize(
    ("written", "path", "words"),
    [
        ({"progressPattern": "step (\\d+"}, ("progressPattern",), "not a regular expression"),
        ({"progressPattern": "a{99999999999999}"}, ("progressPattern",), "not a regular expr"),
        ({"progressPattern": "step \\d+"}, ("progressPattern",), "no group for the step"),
        ({"progressPattern": "(?P<loss>.+)"}, ("progressPattern",), "no group for the step"),
        ({"rules": [{"pattern": "["}]}, ("rules", 0, "pattern"), "not a regular expression"),
        ({"rules": [{"pattern": "nan|"}]}, ("rules", 0, "pattern"), "would match every error"),
        ({"rules": [{"pattern": "a", "kind": "a b"}]}, ("rules", 0, "kind"), "one word"),
        ({"rules": [{"pattern": "a", "advise": "b"}]}, ("rules", 0, "advise"), "mean advice?"),
        ({"maxFailureRate": 30}, ("maxFailureRate",), "at most 1"),
        ({"maxFailureRate": float("nan")}, ("maxFailureRate",), "must be at"),
        ({"restartScope": "replica"}, ("restartScope",), "did you mean Replica?"),
        ({"logFolder": ""}, ("logFolder",), "name a directory"),
    ],
)
def test_a_mistake_is_named(written, path, words):
    with pytest.raises(FieldError) as caught:
        load(Monitor, written)
    assert caught.value.path == path
    assert words in caught.value.problem


def test_only_what_was_asked_for_is_written_out():
    assert Monitor().dump() == {}
    written = {"jobRestart": False, "maxFailureRate": 1, "rules": [{"pattern": "[a]"}]}
    assert load(Monitor, written).dump() == written
