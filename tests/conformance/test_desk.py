import pytest

from harness import manifest, until

ASKS = """
from paceline.train import supervisor_client
for _ in range(10_000):
    supervisor_client.tell("nothing", padding="x" * 1000)
try:
    supervisor_client.ask("nonsense")
except supervisor_client.SupervisorError as error:
    note("refused", why=str(error))
"""


@pytest.mark.once("local")
def test_a_rank_gets_the_controllers_answer_even_after_a_flood(user):
    user.apply(manifest(framework="generic"))
    user.tell(user.ranks(1, 1)[0], ASKS)
    (refusal,) = until(lambda: user.events("refused"))
    assert "does not understand" in refusal["why"]
    assert user.finish()["counts"]["failures"] == 0
