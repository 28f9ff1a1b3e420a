"""What a supervisor makes of files and results when clocks or the operator cannot be relied on."""

import asyncio
import json
import os
import time

import pytest

from paceline.protocol.messages import ADDRESS_VARIABLE, Exit, Report
from paceline.supervisor.output.capture import Output
from paceline.supervisor.platform.pod import PodPlatform


@pytest.fixture
def result_of(monkeypatch, tmp_path):
    monkeypatch.setenv(ADDRESS_VARIABLE, "127.0.0.1")
    pod = PodPlatform({"hello": {}, "pod": {"interpreter": [], "hosts": ["127.0.0.1"]}})

    def result_of(*exits):
        pod.save_result({"result_file": tmp_path / "result"}, Report(exits=exits))
        return json.loads((tmp_path / "result").read_bytes()[:4096])  # as the kubelet cuts it

    return result_of


@pytest.mark.parametrize("length", [1, 450, 599, 600, 3000])
def test_a_pods_result_keeps_the_end_of_an_error_of_any_length(result_of, length):
    error = "".join(map(str, range(length)))[:length]
    assert result_of(Exit(0, 1, 0, tail=error))["exits"][0]["tail"] == error[-600:]


def test_a_pods_result_fits_whatever_the_ranks_have_printed(result_of):
    exits = [Exit(rank, 3, 0, tail="誤" * 3000, printed="誤" * 400) for rank in range(8)]
    assert [each["code"] for each in result_of(*exits)["exits"]] == [3] * 4


@pytest.mark.parametrize("skew", [3600, -3600])
def test_redirected_output_is_a_sign_of_life_whatever_its_date(tmp_path, skew):
    async def made():
        return Output(None, {"inherited": {}, "main": {"cwd": str(tmp_path)}}, None)

    output = asyncio.run(made())
    with (tmp_path / "log").open("wb", buffering=0) as log:
        output.redirects = {"stdout": log.fileno()}
        for _ in range(2):
            log.write(b"step\n")
            os.utime(log.fileno(), (0, time.time() + skew))
            assert 0 <= output.quiet_seconds() < 1000
            output.last_activity -= 1000
            assert 1000 <= output.quiet_seconds() < 2000
