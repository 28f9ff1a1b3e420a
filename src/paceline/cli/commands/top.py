"""The command `top`."""

import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import threading
import time
import tty
from collections import Counter
from collections.abc import Iterator

import click

from paceline.cli import completion, options
from paceline.cli.commands.get import row_of
from paceline.cli.output.terminal import Row, Table, is_screen, paint_phase, warn
from paceline.client.base import FINAL, Job
from paceline.client.following import PHASES
from paceline.client.naming import job_named
from paceline.client.selectors import parse_selector
from paceline.client.targets import Target
from paceline.client.watcher import changes_by_name
from paceline.errors import InputError

_REDRAW_SECONDS = 0.5
_METRICS = 2
# The alternate screen, without a cursor. The terminal cuts long lines, as it knows their width.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[2K", "\x1b[J"


@click.command()
@click.argument("name", required=False, shell_complete=completion.job_names)
@options.selector("Only jobs with these labels")
@options.all_namespaces
@options.target
def top(name: str | None, selector: str | None, all_namespaces: bool, target: Target) -> None:
    """Show jobs, their speed and their latest metrics on one live screen. Press q to quit.

    Without a terminal, it prints the screen once.

    \b
    paceline top
    paceline top -l sweep=lr
    """
    if name and selector:
        raise InputError(options.NAME_OR_SELECTOR)
    selects, client = parse_selector(selector or ""), target.connect(warn)
    listings: Iterator[list[Job]]
    if name:
        listings = ([job] for job, _ in changes_by_name(client, client.get(job_named(name))))
    else:
        listings = client.listings(all_namespaces=all_namespaces)
    latest: list[list[Job] | Exception] = [next(listings)]

    def lines(height: int | None) -> list[str]:
        if isinstance(jobs := latest[0], Exception):
            raise jobs
        return _lines([job for job in jobs if selects(job)], all_namespaces, height)

    def follow() -> None:
        try:
            for latest[0] in listings:
                pass
        except Exception as error:
            latest[0] = error

    if not is_screen():
        return click.echo("\n".join(lines(None)))
    threading.Thread(target=follow, daemon=True).start()
    with contextlib.suppress(KeyboardInterrupt), _screen():
        while True:
            drawn = (_CLEAR_LINE + line for line in lines(shutil.get_terminal_size().lines))
            _write(_HOME + "\r\n".join(drawn) + _CLEAR_BELOW)
            if _quit_was_pressed():
                break
    return None


def _lines(jobs: list[Job], with_namespace: bool, height: int | None) -> list[str]:
    phases = Counter(job["status"]["phase"] for job in jobs)
    counts = [paint_phase(p, f"{phases[p]} {p.lower()}") for p in PHASES if phases[p]]
    headline = f"{time.strftime('%H:%M:%S')}   {', '.join(counts) or 'no jobs'}"
    if not jobs:
        return [headline]
    # Training jobs come first, then waiting jobs, and then the jobs that ended last.
    ended = [job for job in jobs if job["status"]["phase"] in FINAL]
    ended.sort(key=lambda job: job["status"].get("completionTime", ""), reverse=True)
    live = [job for job in jobs if job["status"]["phase"] not in FINAL]
    live.sort(key=lambda job: job["status"]["phase"] in ("Queued", "Suspended"))
    room = len(jobs) if height is None or len(jobs) + 3 <= height else max(height - 4, 1)
    shown = (live + ended)[:room]
    rows = [_row(job, with_namespace) for job in shown]
    used = [title for title in rows[0] if title != "METRICS" or any(row[title] for row in rows)]
    table = Table(PHASE=len("Restarting")).lines([{t: row[t] for t in used} for row in rows])
    more = [f"and {len(jobs) - room} more"] if len(jobs) > room else []
    return [headline, "", *table, *more]


def _row(job: Job, with_namespace: bool) -> Row:
    row = row_of(job, False, with_namespace)
    metrics = (job["status"].get("progress") or {}).get("metrics", {})
    names = sorted(metrics, key=lambda name: "loss" not in name)[:_METRICS]
    message = row.pop("MESSAGE")
    return row | {"METRICS": " ".join(f"{n}={metrics[n]:.4g}" for n in names), "MESSAGE": message}


def _write(text: str) -> None:
    sys.stdout.write(text)
    sys.stdout.flush()


def _quit_was_pressed() -> bool:
    if not select.select([0] if os.isatty(0) else [], [], [], _REDRAW_SECONDS)[0]:
        return False
    return not (keys := os.read(0, 64)) or b"q" in keys.lower()


@contextlib.contextmanager
def _screen() -> Iterator[None]:
    """Switches to the alternate screen, and restores the terminal on any exit or pause."""
    modes = termios.tcgetattr(0) if os.isatty(0) else None

    def enter() -> None:
        if modes:
            tty.setcbreak(0)
        os.write(1, _ENTER.encode())

    def leave() -> None:
        os.write(1, _LEAVE.encode())
        if modes:
            termios.tcsetattr(0, termios.TCSAFLUSH, modes)

    def pause(*_: object) -> None:
        leave()
        os.kill(os.getpid(), signal.SIGSTOP)
        enter()

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    signal.signal(signal.SIGTSTP, pause)
    try:
        enter()
        yield
    finally:
        leave()
