"""One sound message of each kind that a supervisor sends, with every field filled in."""

import json
import time
from dataclasses import asdict

from fuzz.mutation import TEXTS, places, spoil, spoil_text
from fuzz.outputs import ERRORS

from paceline.protocol.messages import Exit, Frame, HookResult, Report, Stack, encode
from paceline.protocol.progress import RankProgress, ReplicaProgress, StepCount

_JSON = [*(t.encode(errors="surrogatepass") for t in TEXTS), b"\xff", b",", b":", b"1e999", b"NaN"]


def reports(rng, round_, now, turn, probe):
    """Of one that runs, that stands still, that hangs, that has failed, and that is not ready."""
    frames = Frame("train.py", 3, "main", "dist.barrier()"), Frame("a.py", 1, "f", "sleep(1)")
    stack = Stack(0, 99, "waiting", frames[: rng.randint(1, 2)], (frames,))
    exit_ = Exit(0, 1, now, asked=rng.random() < 0.2, tail=rng.choice(ERRORS), erred=now)
    base = {"ready": True, "address": "127.0.0.1", "port": 1234, "round": round_, "turn": turn}
    still = {"motion": "still", "still_since": now, "stacks": (stack,), "stacks_for": probe}
    return [
        Report(**base, state="running", errand=HookResult("a", 1, tail="no")),
        Report(**base, state="running", **still),
        Report(**base, state="running", silent=True, **still),
        Report(**base, state="stopped", exits=(exit_,), stacks=(stack,)),
        Report(waiting_for="it is importing", broken=rng.choice([None, exit_])),
    ]


def sound(rng, round_, now=None, turn=0, probe="end"):
    now = now or time.time()
    step = rng.randrange(1000)
    count = StepCount(step, 1000, 3, 1, 2, 500, {"loss": 0.5})
    traces = [
        RankProgress(n, count, now, 1, now - 9, 1, 0, (0.1, 0.2), (n + 1, n + 2)) for n in range(2)
    ]
    asked = {"verb": rng.choice(["next", "leave", "save"]), "name": "default", "holder": "a"}
    asked |= {"count": 9, "digest": "d", "passes": 2, "timeout": 5, "max_failures": 1}
    asked |= {"ticket": rng.randrange(3), "failure": "no", "heard": 0, "seconds": 1}
    question = {"id": 1, "topic": "shards", "rank": 0, "round": round_, "turn": turn, "body": asked}
    others = [
        {"progress": asdict(ReplicaProgress(round_, tuple(traces)))},
        {"progress": asdict(ReplicaProgress(round_, tuple(traces[:1])))},
        {"question": question},
        {"lessons": {"launcher": False, "imports": [[{"module": "json", "given": {"A": None}}]]}},
        {"output": {"text": "a line\n", "whole": False, "last": False}},
    ]
    return rng.choice(
        [{"report": asdict(each)} for each in reports(rng, round_, now, turn, probe)] + others
    )


def spoiled(rng, message):
    """As one line."""
    message = json.loads(json.dumps(message))
    if rng.random() < 0.1:
        return spoil_text(rng, encode(message), _JSON).replace(b"\n", b"") + b"\n"
    if rng.random() < 0.15:
        parent, key = rng.choice(list(places(message)))
        if isinstance(parent[key], str):
            parent[key] = (parent[key] or "a")[:100] * 2000 + "a" * 100_000
        elif isinstance(parent[key], list):
            parent[key] *= 100
    return encode(spoil(rng, message, rng.choice([0, 1, 1, 2, 4])))
