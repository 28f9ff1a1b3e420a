"""What happens to a local job whose servers cannot be kept on the loopback interface."""

import asyncio
from types import SimpleNamespace

import pytest

from paceline.supervisor.launch import loopback


@pytest.mark.parametrize(
    ("has_hardware", "ranks", "opt_out", "expected"),
    [(True, 2, "", "refused"), (True, 2, "1", ""), (True, 1, "", "noted"), (False, 2, "", "noted")],
)
def test_servers_that_would_be_open_on_the_machines_network_are_refused(
    tmp_path, monkeypatch, has_hardware, ranks, opt_out, expected
):
    monkeypatch.setattr(loopback, "_SECCOMP_AND_LISTEN", {})
    monkeypatch.setattr(loopback, "_HARDWARE_INTERFACES", f"{tmp_path}/*/device")
    (tmp_path / "eth0" / ("device" if has_hardware else "queues")).mkdir(parents=True)
    notes = []
    context = SimpleNamespace(
        address="127.0.0.1",
        order=lambda: {"wiring": {"variables": {}}, "place": {"world_size": ranks}},
        own_port=SimpleNamespace(number=2222),
        setup={"main": {"env": {"PACELINE_OPEN_SERVERS": opt_out}}},
        output=SimpleNamespace(note_once=notes.append),
    )

    async def prepare():
        return loopback.keep_servers_on_loopback(context)

    why = asyncio.run(prepare())
    assert ("PACELINE_OPEN_SERVERS=1" in why) == bool(why) == (expected == "refused")
    assert len(notes) == (expected == "noted")
