from contextlib import closing

from paceline.client.logs import LogReader
from paceline.supervisor.output import logfile


def live(folder, replica, incarnation, *texts):
    with closing(logfile.LogFile(f"{folder}/{replica}.{incarnation}")) as log:
        for text in texts:
            log.write(incarnation, "0", "out", text.encode() + b"\n")


def read(folder, replica="worker-1"):
    return [each.text.decode() for each in LogReader(folder).read() if each.replica == replica]


def test_a_replicas_earlier_lives_share_the_room_of_one(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "FILE_BYTES", 100)
    live(tmp_path, "worker-10", 1, "another replica's")
    for life in range(1, 13):
        live(tmp_path, "worker-1", life, *(f"{life}-{n}".ljust(100) for n in range(4)))
    texts = [text.strip() for text in read(tmp_path)]
    assert [text for text in texts if "gone" not in text][-4:] == ["12-0", "12-1", "12-2", "12-3"]
    assert "11-0" in texts
    assert "9-3" not in texts
    assert any("oldest output of this replica was deleted" in text for text in texts)
    assert len(list(tmp_path.glob("worker-1.*"))) <= 2 * logfile.FILES_KEPT
    assert read(tmp_path, "worker-10") == ["another replica's"]


def test_short_lives_are_kept_up_to_a_number(tmp_path, monkeypatch):
    monkeypatch.setattr(logfile, "EARLIER_FILES_KEPT", 10)
    for life in range(1, 12):
        live(tmp_path, "worker-1", life, str(life))
    assert sorted(read(tmp_path), key=int) == [str(life) for life in range(1, 12)]
    live(tmp_path, "worker-1", 12, "12")
    assert {"1", "2", "12"}.intersection(read(tmp_path)) == {"2", "12"}
