"""What the dashboard keeps between two requests, and how it lays out a job's replicas."""

from dataclasses import replace

from paceline.api.status import Attempt, Group, Incident, MemberState, Phase, Status, format_time
from paceline.client.logs import Record
from paceline.client.report import assemble
from paceline.dashboard import rows, tails
from paceline.dashboard.details import MAX_LANES, replicas_over_time
from paceline.dashboard.tails import Choice, Tail
from paceline.records.history import update_history


def job(name, **status):
    metadata = {"uid": name, "name": name, "namespace": "x", "labels": {}}
    metadata["creationTimestamp"] = format_time(0)
    return {"metadata": metadata, "spec": {}, "status": Status().dump() | status}


def test_a_cursor_gets_what_has_changed_or_else_everything(monkeypatch):
    def since(cursor):
        answer = table.since(cursor)
        return answer["whole"], [row["name"] for row in answer["rows"]], answer["removed"]

    monkeypatch.setattr(rows, "_REMOVALS_KEPT", 1)
    table = rows.Rows()
    table.update([job("a"), job("b"), job("c")])
    cursor = table.since("")["cursor"]
    table.update([job("a", replicas=1), job("b", round=2)])  # no row shows the first change
    assert since(cursor) == (False, ["b"], ["c"])
    table.set_queues({"a": "team"})
    assert since(cursor) == (False, ["a", "b"], ["c"])
    assert since(table.since(cursor)["cursor"]) == (False, [], [])
    for foreign in ("", "x.1", cursor + "9" * 5000, rows.Rows().since("")["cursor"]):
        assert since(foreign) == (True, ["a", "b"], [])
    table.update([job("a")])
    assert since(cursor) == (True, ["a"], [])


class Output:
    def __init__(self):
        self.unread, self.lasts, self.tail = [], [], Tail(self.read)

    def read(self, last):
        self.lasts.append(last)
        unread, self.unread = self.unread, []
        return iter(unread)

    def say(self, text, rank=0, round_=1, complete=True):
        self.unread.append(Record(0, round_, "w", f"w-{rank}", str(rank), "out", complete, text))

    def look(self, cursor="", is_over=False, **choice):
        while (answer := self.tail.since(cursor, Choice(**choice), is_over=is_over))["behind"]:
            pass
        return answer | {key: [e["text"] for e in answer[key]] for key in ("lines", "unended")}


def test_output_is_shown_as_a_terminal_would_leave_it():
    output = Output()
    output.say(b"\x1b[1;31mred\x1b[0m \x1b]0;title\x07\x00\xff\r")
    output.say(b"\r10%\r20%", complete=False)
    output.say(b"x" * 10**6, rank=10)
    output.say(b"other", rank=9)
    first = output.look()
    assert first["lines"] == ["red \ufffd\ufffd", "x" * tails.LINE_BYTES + "…", "other"]
    assert (first["unended"], first["sources"]) == (["20%"], ["0", "9", "10"])
    output.say(b"\r30%", complete=False)
    output.say(b"again", round_=2, complete=False)
    later = output.look(first["cursor"], is_over=True)
    assert (later["whole"], later["lines"], later["unended"]) == (False, ["30%", "again"], [])
    assert output.look(source="0", round=1, text="RED")["lines"] == first["lines"][:1]
    output.tail.close()
    assert output.lasts[-1] and output.lasts.count(True) == 1


def test_a_chatty_rank_pushes_out_nobody_else_and_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(tails, "_ALL_LINES", 6000)
    output = Output()
    output.say(b"last words", rank=99)
    for rank in range(8):
        for at in range(2000):
            output.say(b"%d" % at, rank=rank)
    assert output.look(source="99")["lines"] == ["last words"]
    assert output.look(source="3")["lines"][-1] == "1999"
    assert len(output.look()["lines"]) == tails.SHOWN_LINES
    assert sum(len(output.look(source=str(rank))["lines"]) for rank in range(8)) <= 6000


def lanes(*statuses, memberships=True):
    history = None
    for status in statuses:
        history = update_history(history, status)
    record = history.dump()
    report = assemble(job("a", conditions=[]), None, 50) | {
        key: record[key] for key in ("rounds", "incidents")
    }
    found = replicas_over_time(report, record["lineups"] if memberships else [])
    second = {format_time(at): at for at in range(51)}
    spans = {
        lane["name"]: [(second[span["start"]], second[span["end"]]) for span in lane["spans"]]
        for lane in found["lanes"]
    }
    return spans, [each["size"] for each in found["sizes"]], found["hiddenLanes"]


def test_lanes_follow_holes_and_members_that_leave_within_a_round():
    group = Group({"worker": "0,2"}, 1, 1, since=10)
    whole = Status(Phase.RUNNING, round=1, group=group)
    incident = Incident("failure", "Error", "", 1, 20, "worker", 2)
    away = replace(group, attempts={"worker-2": Attempt(0, 1, 10, MemberState.ABSENT)})
    without = replace(whole, group=away, incident=incident)
    back = replace(without, group=replace(group, attempts={"worker-2": Attempt(1, 2, 30)}))
    spans = {"worker-0": [(10, 50)], "worker-2": [(10, 20), (30, 50)]}
    assert lanes(whole, without, without, back) == (spans, [2, 1, 2], 0)
    assert list(lanes(whole, memberships=False)[0]) == ["worker-0", "worker-1"]


def test_of_many_replicas_the_one_to_blame_has_a_lane():
    incident = Incident("failure", "Error", "", 1, 20, "worker", 77)
    status = Status(round=1, group=Group({"worker": "0-99"}, 1, 1, since=10), incident=incident)
    spans, sizes, hidden = lanes(status)
    assert ("worker-77" in spans, sizes, hidden) == (True, [100], 100 - MAX_LANES)
