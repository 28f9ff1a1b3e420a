"""The dashboard's server, without a browser. See tests/dashboard for the page."""

import json
import signal

import pexpect
import psutil
from dashboard_harness import Dashboard, suspended

from harness import TIMEOUT, manifest, until
from paceline.client.standalone.client import LocalClient


def test_it_answers_only_its_own_page_with_its_token_on_loopback(user):
    user.apply(manifest(policy={"suspend": True}, maxReplicas=2))
    dashboard, uid = Dashboard(user), user.job()["metadata"]["uid"]
    job, port = f"/api/jobs/{user.namespace}/job", dashboard.port
    sockets = psutil.Process(dashboard.process.pid).net_connections()
    assert [tuple(each.laddr) for each in sockets] == [("127.0.0.1", port)]

    def status(path, body=None, **headers):
        return dashboard.request(path, body, **headers)[0].status

    reads = [
        (path, None) for path in ("/api/jobs", "/api/queues", job, f"{job}/why", f"{job}/logs")
    ]
    for path, body in [*reads, (job, json.dumps({"uid": uid, "verb": "delete"}))]:
        for wrong in (None, "Bearer ", "Bearer é", f"Bearer {dashboard.token}x"):
            assert status(path, body, Authorization=wrong) == 401
        for host in ("example.test", f"localhost.example.test:{port}"):
            assert status(path, body, Host=host) == 403
        for origin in ("http://example.test", "null", f"http://127.0.0.1:{port + 1}"):
            assert status(path, body, Origin=origin) == 403
        assert status(path, body, Sec_Fetch_Site="same-site") == 403
    assert [status(path, Origin=dashboard.origin) for path, _ in reads] == [200] * len(reads)
    assert status(job, Host="localhost:9", Origin="http://localhost:9") == 200  # by a tunnel
    assert status("/", Authorization=None) == 401
    assert status("/static/..%2Fguard.py") == 404
    response, _ = dashboard.request(f"/?token={dashboard.token}", Authorization=None)
    assert response.status == 200
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]

    for order, code, words in [
        ("{", 400, "Invalid JSON"),
        ({"uid": uid, "verb": "fault"}, 400, "verb"),
        ({"uid": uid, "verb": "scale"}, 400, "replicas"),
        ({"uid": uid, "verb": "scale", "replicas": 9}, 400, "9"),
        ({"uid": "of-an-earlier-job", "verb": "delete"}, 404, "no job"),
    ]:
        response, content = dashboard.request(job, order if order == "{" else json.dumps(order))
        assert (response.status, words in json.loads(content)["error"]) == (code, True), content
    assert status("/api/jobs/other/job") == 404
    assert status(f"{job}/logs?round=x") == 400
    assert user.status()["phase"] == "Suspended"

    assert "already in use" in user("dashboard", f"--port={port}", code=2).stderr
    dashboard.process.send_signal(signal.SIGINT)
    assert dashboard.process.wait(30) == 0
    assert "Traceback" not in (user.folder / "dashboard.out").read_text()


def test_only_changes_are_listed_in_every_namespace_and_across_controllers(owner, monkeypatch):
    owner.apply(*suspended(3))
    dashboard = Dashboard(owner, "-A", "-n", "elsewhere")
    first = dashboard.get("jobs")
    assert dashboard.get(f"jobs/{owner.namespace}/sweep-1")["phase"] == "Suspended"
    monkeypatch.setenv("PACELINE_HOME", str(owner.home))
    listings = LocalClient(owner.namespace).listings()
    before = next(listings)

    owner("delete", "sweep-0")
    owner("resume", "sweep-2")
    owner.reaches("Running", "sweep-2")
    untouched, resumed = next(listings)
    assert untouched is before[1]
    assert resumed["status"]["phase"] == "Running"

    owner("controller", "stop")
    owner("delete", "sweep-2")
    assert [job["metadata"]["name"] for job in next(listings)] == ["sweep-1"]
    until(lambda: len(dashboard.get("jobs", since=first["cursor"])["removed"]) == 2)
    assert dashboard.get("jobs", since=first["cursor"])["rows"] == []


def test_on_a_terminal_a_browser_is_opened_without_the_token_on_its_command_line(user):
    browser = user.write("browser", '#!/bin/sh\necho "opened $* with $(cat "${1#file://}")."\n')
    browser.chmod(0o755)
    program, *arguments = user.argv("dashboard", "--port=0")
    env = user.env | {"BROWSER": str(browser)}
    with pexpect.spawn(program, arguments, env=env, encoding="utf-8", timeout=TIMEOUT) as terminal:
        terminal.expect(r"(http://\S+token=(\S+))\s")
        address, token = terminal.match.groups()
        terminal.expect(r"opened (.*) with (.*>)\.")
        assert token not in terminal.match[1]
        assert address in terminal.match[2]
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
