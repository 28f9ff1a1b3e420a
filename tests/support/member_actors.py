"""Starts and observes actors that speak for the ranks of `paceline.train`; see member.py."""

from harness import ACTOR, SCRIPTS, manifest, until

MEMBER = [*ACTOR, f"exec(open({str(SCRIPTS / 'member.py')!r}).read())"]


def told(user, actor, **fields):
    """Waits until the actor has been told a membership with these fields, and returns it."""

    def found():
        return user.events("membership", order=actor["order"], **fields)

    return until(found, lambda: f"{fields} but {user.status()}")[0]


def joiner(user, count):
    """Returns the latest actor, once there have been `count` starts."""
    until(lambda: len(user.events()) >= count, lambda: user.status()["message"])
    return user.events()[count - 1]


def start(user, ranks, **options):
    user.apply(manifest(**{"command": MEMBER} | options))
    actors = user.ranks(1, ranks)
    user.reaches("Running", reason="Running")
    return actors
