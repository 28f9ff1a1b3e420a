"""The dashboard in a real browser. With --context, what is not marked local runs on a cluster."""

import os
import re
import signal

import pytest
from dashboard_harness import Dashboard, suspended
from playwright.sync_api import expect
from queue_objects import applied, ours

from harness import ACTOR, manifest, until

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script><b>bold</b> &amp; </span>"
STEPPING = """
import itertools, threading
def step():
    for at in itertools.count(1):
        print(f"step {at}/100000 loss {1 / at:.4f}", flush=True)
        time.sleep(0.1)
threading.Thread(target=step, daemon=True).start()
"""


def press(page, name, within=None):
    scope = page.get_by_role("dialog") if within else page.locator(".actions")
    scope.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page, name)
    press(page, name, within="dialog")


def figure(page, title):
    return page.locator(".figures > div").filter(has=page.get_by_text(title, exact=True))


def fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    until(lambda: page.evaluate("document.documentElement.scrollWidth") == 360)
    page.set_viewport_size({"width": 1280, "height": 900})


def test_a_live_job_is_killed_recovers_and_is_steered(user, page):
    page.goto(Dashboard(user).address)
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    user.apply(manifest(replicas=2, maxReplicas=3, command=[*ACTOR, STEPPING]))
    expect(page.locator("td:is(.phase, .replicas)")).to_have_text(["Running", "2/2"])
    page.get_by_role("link", name="job", exact=True).click()
    why, phase = page.get_by_role("region", name="Why"), page.locator(".title .badge")
    expect(why).to_contain_text("Nothing has gone wrong")
    expect(page.locator('[data-track="Steps/s"] .curve')).to_have_count(1)

    os.kill(user.ranks(1, 2)[1]["pid"], signal.SIGKILL)
    expect(page.locator(".incidents li")).to_contain_text([re.compile("failure.*round 1.*SIGKILL")])
    expect(why).to_contain_text("worker-1, rank 1")
    expect(why).to_contain_text("continued with round 2")
    expect(phase).to_have_text("Running")
    expect(figure(page, "Failures")).to_contain_text("1")
    expect(page.locator('[data-track="worker-1"] .sign.failure')).to_have_count(1)
    expect(page.locator('[data-track="worker-0"] .sign')).to_have_count(0)
    expect(page.locator('[data-track="Activity"] .recovering').first).to_be_attached()
    expect(page.locator('[data-track="Steps/s"] .curve')).to_have_count(2)
    expect(page.get_by_role("row", name=re.compile(r"Training [1-9].*%"))).to_be_visible()

    page.get_by_role("log").evaluate("log => log.scrollTo(0, 0)")
    page.get_by_role("button", name="Follow").click()
    page.get_by_role("button", name="Zoom").click()
    expect(page.get_by_label("Time range")).to_have_value("zoom")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".tip")).to_contain_text("Round 2, 2 replicas")
    page.get_by_role("button", name="Take stacks").click()
    expect(why).to_contain_text(re.compile(r"actor\.py:\d+ in"))

    press(page, "Scale")
    page.get_by_role("spinbutton", name="Replicas").fill("3")
    page.keyboard.press("Enter")
    assert len(user.ranks(3, 3)) == 3
    expect(figure(page, "Replicas")).to_contain_text("3/3")
    expect(page.locator('[data-track="worker-2"] .member')).to_have_count(1)
    fits_a_phone(page)

    confirm(page, "Suspend")
    user.reaches("Suspended")
    expect(phase).to_have_text("Suspended")
    press(page, "Resume")
    user.ranks(4, 3)
    press(page, "Delete")
    press(page, "Cancel", within="dialog")
    expect(phase).to_have_text("Running")
    confirm(page, "Delete")
    expect(page.get_by_text("No jobs yet")).to_be_visible()
    assert user.names() == []


def test_html_from_a_job_stays_text_and_logs_are_chosen_by_rank(user, page):
    page.on("dialog", lambda dialog: pytest.fail(f"a script ran: {dialog.message}"))
    speak = f"print('\\x1b[31mrank', rank, 'says\\x1b[0m', {HTML!r}, flush=True)"
    user.apply(manifest(replicas=2, command=[*ACTOR, speak], policy={"backoffLimit": 0}))
    page.goto(f"{Dashboard(user).address}#/jobs/{user.namespace}/job")
    said = page.locator(".line .text").filter(has_text="says")
    expect(said).to_have_count(2)
    assert sorted(said.all_text_contents()) == [f"rank {rank} says {HTML}" for rank in (0, 1)]
    page.get_by_label("Rank", exact=True).select_option("rank 0")
    expect(page.locator(".line .text")).to_have_text([f"rank 0 says {HTML}"])
    expect(page.get_by_role("button", name="Scale")).to_be_disabled()

    user.tell(user.ranks(1, 2)[1], f"raise ValueError({HTML!r})")
    expect(page.locator(".title .badge")).to_have_text("Failed")
    for place in (".message", ".incidents", ".why pre"):
        expect(page.locator(place).first).to_contain_text(HTML)
    page.get_by_role("button", name="Output of rank 1").click()
    page.get_by_label("Search the logs").fill("valueerror:")
    expect(page.locator(".line .text")).to_have_text([f"ValueError: {HTML}"])
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    fits_a_phone(page)
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.locator("td.message")).to_contain_text(HTML)
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    with pytest.raises(Exception, match="TrustedHTML"):
        other = page.context.new_page()
        other.goto(page.url)
        other.evaluate("document.body.innerHTML = '<b>'")


def test_a_queue_shows_its_use_and_who_is_next(user, page):
    name = user.namespace
    with applied(user, ours("Queue", name, quota={"pods": 1})):
        user.apply(manifest("first", spec={"queue": name}))
        user.reaches("Running", "first")
        user.apply(manifest("second", spec={"queue": name}), *suspended(1))
        page.goto(Dashboard(user).address)
        queue = page.get_by_role("article").filter(has_text=name)
        expect(queue).to_contain_text("1 running, 1 waiting")
        expect(queue).to_contain_text("1 of 1")
        queue.get_by_role("button").click()
        expect(page.locator("td.name")).to_have_text(["first", "second"])
        fits_a_phone(page)
        queue.get_by_role("link", name="second").click()
        expect(page.get_by_role("region", name="Why")).to_contain_text("too little quota")
        user("delete", "second")
        expect(page.get_by_text("This job has been deleted")).to_be_visible()


@pytest.mark.local
def test_of_a_thousand_jobs_only_changes_travel_and_only_a_page_is_drawn(owner, page):
    owner.apply(*suspended(1000))
    page.goto(Dashboard(owner).address)
    expect(page.get_by_role("button", name="1,000 Suspended")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(50)
    page.get_by_role("button", name="Job", exact=True).click()
    expect(page.locator("td.name").first).to_have_text("sweep-0")
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_text(re.compile("51.100 of 1,000"))).to_be_visible()
    page.get_by_label("Filter jobs").fill("seed=777")
    expect(page.locator("td.name")).to_have_text(["sweep-777"])

    answers = []
    page.on("response", lambda each: "api/jobs?" in each.url and answers.append(each))
    owner("resume", "sweep-777")
    owner("delete", "sweep-3")
    expect(page.locator("td.phase")).to_have_text(["Running"])
    page.get_by_label("Filter jobs").fill("")
    expect(page.get_by_role("button", name="999 All")).to_be_visible()
    sent = {row["name"] for each in list(answers) for row in each.json()["rows"]}
    assert {"sweep-777"} <= sent <= {"sweep-777", "sweep-3"}


@pytest.mark.local
def test_the_page_keeps_its_token_out_of_sight_and_says_when_it_is_not_live(user, page):
    user.apply(*suspended(1))
    dashboard = Dashboard(user)
    page.goto(dashboard.origin)
    expect(page.get_by_role("alert")).to_contain_text("needs its token")
    expect(page.locator("tbody tr")).to_have_count(0)
    # As the command opens it.
    leap = f'<meta http-equiv="refresh" content="0;url={dashboard.address}">'
    page.goto(user.write("open.html", leap).as_uri())
    expect(page.locator("td.name")).to_have_text(["sweep-0"])
    assert dashboard.token not in page.url
    page.get_by_label("Theme").select_option("Dark")
    page.reload()
    expect(page.locator("td.name")).to_have_text(["sweep-0"])
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 17, 22)")
    expect(page.get_by_role("alert")).to_be_hidden()
    dashboard.process.terminate()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
