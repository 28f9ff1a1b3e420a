"""Computes the answers of `why` and `stacks`. `docs/start/troubleshooting.md` describes them."""

import re
import time

from paceline.api.commands import DumpStacks
from paceline.client.base import (
    FINAL,
    NO_STATUS_YET,
    Client,
    Job,
    current_progress,
    failures_so_far,
    seconds_of,
)
from paceline.diagnosis.causes import ADVICE, HANG, NOT_FINITE, START_PATTERNS, STARTED_OVER
from paceline.errors import NotFoundError, PacelineError
from paceline.json_types import Json

HEALTHY = "Healthy"
_VERSION = 1
_ON_REQUEST = ("Cancelled", "Deleted")
_NO_INCIDENTS = (*_ON_REQUEST, "Invalid", "DeadlineExceeded", "StartDeadlineExceeded")
# A record is written just after the status that it belongs to.
_RECORD_SECONDS, _FRESH_SECONDS, _STACKS_SECONDS, _POLL_SECONDS = 3.0, 20.0, 20.0, 0.05


def explain(client: Client, job: Job) -> Json:
    status = job["status"]
    group, incident = status.get("group", {}), status.get("incident")
    progress = status.get("progress", {})
    stragglers = current_progress(job).get("stragglers", [])
    answer = {
        "job": job["metadata"]["name"],
        **{field: status[field] for field in ("phase", "reason", "message", "round")},
        "cause": _cause(HEALTHY, {"message": status["message"]}),
        "trace": "",
        "stacks": [],
        "victims": 0,
        "alike": 0,
        "action": "",
        "advice": "",
        "stragglers": stragglers,
        "earlier": [],
        "warnings": _warnings(progress),
    }
    if suspicion := group.get("suspicion"):
        return answer | _explain_suspected_hang(client, job, suspicion)
    if wait := _explain_wait(status):
        return answer | wait
    if "notFinite" in progress and status["phase"] != "Failed":
        cause = _cause(NOT_FINITE, progress["notFinite"] | {"round": progress["round"]})
        return answer | {"cause": cause, "advice": ADVICE[NOT_FINITE]}
    if incident:
        return answer | _explain_incident(client, job, incident)
    if stragglers:
        return answer | {"cause": _cause("Straggler", stragglers[0]), "advice": ADVICE["Straggler"]}
    return answer


def live_stacks(client: Client, job: Job) -> Json:
    """Asks the job's supervisors for the ranks' stacks, and waits for them."""
    name = job["metadata"]["name"]
    earlier = _record(client, job, "stacks").get("request", "")
    _require_ranks(job)
    client.send_command(job, DumpStacks())
    deadline, pause = time.monotonic() + _STACKS_SECONDS, _POLL_SECONDS
    while (record := _record(client, job, "stacks")).get("request", "") == earlier:
        if time.monotonic() > deadline:
            raise PacelineError(f"{name} sent no stack traces in {_STACKS_SECONDS:g} s; try again")
        time.sleep(pause := min(pause * 1.3, 0.5))
        if (job := client.get(name))["status"]["phase"] in (*FINAL, "Suspended", "Queued"):
            _require_ranks(job)
    fields = {"time": "", "round": 0, "groups": [], "unanswered": []}
    return {"job": name} | {field: record.get(field, empty) for field, empty in fields.items()}


def _warnings(progress: Json) -> list[Json]:
    """Returns the problems that have harmed the training without stopping it."""
    found = {STARTED_OVER: progress.get("startedOver"), NOT_FINITE: progress.get("notFinite")}
    return [
        {"kind": kind, "message": each["message"], "advice": ADVICE[kind]}
        for kind, each in found.items()
        if each
    ]


def _require_ranks(job: Job) -> None:
    name, status = job["metadata"]["name"], job["status"]
    if not any(role["active"] for role in status["roles"].values()):
        raise PacelineError(f"{name} is {status['phase']}, so no ranks run; see `paceline why`")


def _cause(kind: str, source: Json) -> Json:
    fields = ("role", "index", "rank", "message", "round", "time", "exitCode", "signature")
    return {"kind": kind} | {field: source.get(field) for field in fields}


def _record(client: Client, job: Job, name: str) -> Json:
    record = client.record(job, name) or {}
    return record if record.get("version") == _VERSION else {}


def _explain_wait(status: Json) -> Json | None:
    """Explains what blocks or has ended the job, unless that is an incident."""
    phase, reason, message = status["phase"], status["reason"], status["message"]
    known = next((known for known in START_PATTERNS if re.search(known.pattern, message)), None)
    if phase in FINAL:
        explained = phase == "Succeeded" or ("incident" in status and reason not in _NO_INCIDENTS)
    elif phase in ("Restarting", "Scaling"):
        waits = reason == "WaitingForReplicas" and known
        explained = "incident" in status and not waits and "ending" not in status.get("group", {})
    else:
        explained = phase == "Running" and reason not in ("OutOfTouch", "ControllerError")
    if explained:
        return None
    known = known if reason not in ("Invalid", NO_STATUS_YET) and phase != "Queued" else None
    kind = known.kind if known else reason
    who = re.search(r"waiting for ([a-z][-a-z0-9]*)-(\d+):", message)
    source = {"message": message} | ({"role": who[1], "index": int(who[2])} if who else {})
    advice = (known and known.advice) or ADVICE.get(kind) or ADVICE.get(phase, "")
    action = "keeps trying, and uses no retry for it" if known and phase not in FINAL else ""
    return {"cause": _cause(kind, source), "advice": advice, "action": action}


def _explain_suspected_hang(client: Client, job: Job, suspicion: Json) -> Json:
    timeout = job["spec"].get("monitor", {}).get("hangTimeoutSeconds")
    action = "only reports this, since monitor.hangTimeoutSeconds is not set"
    if timeout:
        action = f"will restart the job once it has been silent for {timeout} s"
    try:
        groups = _record(client, job, "stacks").get("groups", [])
    except PacelineError:
        groups = []
    return {
        "cause": _cause(suspicion["reason"], suspicion),
        "stacks": sorted(groups, key=lambda group: suspicion.get("rank") not in group["ranks"]),
        "action": action,
        "advice": ADVICE[suspicion["reason"]],
    }


def _explain_incident(client: Client, job: Job, incident: Json) -> Json:
    kind: str = incident.get("cause") or incident["reason"]
    answer = {"cause": _cause(kind, incident), "action": _action(job, incident)}
    answer["advice"] = ADVICE.get(kind, "")
    if incident["kind"] == "resize":
        return answer
    try:
        kept = _kept_incidents(client, job, incident["time"])
    except NotFoundError:
        kept = []
    except PacelineError as error:
        return answer | {"trace": f"(its details cannot be read: {error})"}
    if kept and kept[-1].get("time") == incident["time"]:
        details = kept.pop()
        fields = ("trace", "stacks", "victims", "alike", "advice")
        answer |= {field: details[field] for field in fields if field in details}
    if kind == HANG and incident.get("rank") is None:
        answer["advice"] = ADVICE["Standstill"]
    return answer | {"earlier": kept}


def _kept_incidents(client: Client, job: Job, latest: str) -> list[Json]:
    """Returns the recorded incidents up to the time `latest`, oldest first."""
    is_fresh = time.time() - seconds_of(latest) < _FRESH_SECONDS
    deadline = time.monotonic() + _RECORD_SECONDS * is_fresh
    while True:
        kept = _record(client, job, "why").get("incidents", [])
        if (kept and kept[-1]["time"] >= latest) or time.monotonic() >= deadline:
            return [each for each in kept if each["time"] <= latest]
        time.sleep(_POLL_SECONDS)


def _action(job: Job, incident: Json) -> str:
    status = job["status"]
    if status["phase"] == "Failed":
        refusal = status["message"].removeprefix(incident["message"]).strip()
        return f"failed the job: {refusal[1:-1]}" if refusal.startswith("(") else "failed the job"
    if incident.get("inPlace"):
        done = "kept the other ranks running"
    elif status["round"] > incident["round"]:
        done = f"continued with round {status['round']}"
    elif "group" in status or status["phase"] == "Succeeded":
        done = "continued in the same round"
    else:
        done = "is starting the next round"
    if incident["kind"] == "failure":
        done += f" ({failures_so_far(job, status['counts']['failures'])})"
    else:
        done += ", and used no retry"
    why = incident.get("fallback")
    return f"{done}; it could not continue in place: {why}" if why else done
