"""How a pod's output becomes lines, and how much of it is kept."""

import asyncio

from paceline.backends.kubernetes.replicas.log_tails import MAX_BYTES, capped
from paceline.protocol.messages import TAIL_CHARACTERS
from paceline.supervisor.output.console import Console


def written(*writes):
    async def write():
        console = Console()
        for round_, source, data in writes:
            console.write(round_, source, "out", data)
        return console

    return asyncio.run(write())


def test_ranks_do_not_break_into_one_anothers_lines(capfd):
    written((1, "0", b"zer"), (1, "1", b"one\r\nunen"), (1, "0", b"o\n"), (2, "@shell", b"next\n"))
    assert capfd.readouterr().out.splitlines() == [
        "[rank 1, round 1] one",
        "[rank 0, round 1] zero",
        "[rank 1, round 1] unen",
        "[shell, round 2] next",
    ]


def test_a_progress_bar_is_shown_as_it_was_last_drawn(capfd):
    written(*((1, "0", b"\r%d%%" % done) for done in range(101)), (1, "0", b"\n"))
    assert capfd.readouterr().out == "[rank 0, round 1] 100%\n"


def test_the_tail_is_bounded_and_begins_with_a_whole_line():
    console = written((1, "0", b"".join(b"%d \xff\n" % n for n in range(5000))))
    tail = console.take(whole=False)
    assert TAIL_CHARACTERS - 100 < len(tail) <= TAIL_CHARACTERS
    assert all(line[:2] == "20" and "[rank 0, round 1] " in line for line in tail.splitlines())
    assert tail.endswith("4999 \ufffd\n")
    assert (console.take(whole=False), console.take(whole=True)) == ("", tail)
    assert len(written((1, "0", b"x" * 10**5 + b"\n")).take(whole=True)) == TAIL_CHARACTERS


def test_tails_share_the_record_and_only_the_oldest_go():
    def tail(second):
        return "".join(f"{second:04}Z line {n} \u00e9\n" for n in range(900))

    few = capped({"short": "0000Z last words\n"} | {str(n): tail(n) for n in range(100)})
    assert len(few) == 101
    assert few["short"] == "0000Z last words\n"
    many = capped({str(n): tail(n) for n in range(600)})
    assert sorted(map(int, many)) == list(range(88, 600))
    for tails in (few, many):
        assert 0.9 * MAX_BYTES < sum(len(text.encode()) for text in tails.values()) <= MAX_BYTES
        assert tail(99).endswith("\n" + tails["99"])
