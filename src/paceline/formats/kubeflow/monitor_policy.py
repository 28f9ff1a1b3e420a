"""Converts AIMaster's `jobMonitorPolicy`, given as fields or as flags, into `spec.monitor`."""

import contextlib
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline.api.documents import Path
from paceline.api.model import NonNegative, Positive, load
from paceline.errors import FieldError
from paceline.formats.foreign import Foreign, Translation
from paceline.json_types import Json

# The operator's flag comes first, and then the flag that PAI-DLC documents.
_FLAGS = {
    "executionMode": ("execution-mode", "job-execution-mode"),
    "enableJobRestart": ("enable-job-restart",),
    "maxNumOfJobRestart": ("max-num-of-job-restart",),
    "enableLogHangDetection": ("enable-log-hang-detection", "enable-job-hang-detection"),
    "logHangIntervalInSeconds": ("log-hang-interval-in-seconds", "job-hang-interval"),
    "enablePodCompletedDetection": (
        "enable-pod-completed-detection",
        "enable-job-exit-hang-detection",
    ),
    "podCompletedIntervalInSeconds": (
        "pod-completed-interval-in-seconds",
        "job-exit-hang-interval",
    ),
    "maxNumOfSameError": ("max-num-of-same-error",),
    "maxToleratedFailureRate": ("max-tolerated-failure-rate",),
    "enableLogDirectToNas": ("enable-log-redirect-to-nas", "enable-log-direct-to-nas"),
    "faultTolerantPolicy": ("fault-tolerant-policy",),
}
_FIELDS = {flag: field for field, flags in _FLAGS.items() for flag in flags}
# By field of `spec.monitor`: the policy's switch for it, and the policy's field with its value.
_SWITCHED = {
    "maxJobRestarts": ("enableJobRestart", "maxNumOfJobRestart"),
    "hangTimeoutSeconds": ("enableLogHangDetection", "logHangIntervalInSeconds"),
    "finishTimeoutSeconds": ("enablePodCompletedDetection", "podCompletedIntervalInSeconds"),
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_SHARED_VOLUMES = ("nfs", "persistentVolumeClaim", "csi", "hostPath")  # the likeliest first


def _mode(value: Any) -> Any:
    return value.strip().capitalize() or "Sync" if isinstance(value, str) else value


def _rate(value: Any) -> float | None:
    """Parses a rate. AIMaster wants a string, but people leave the quotes out."""
    with contextlib.suppress(TypeError, ValueError):
        rate = -1.0 if value == "" else float(value)
        if not isinstance(value, bool) and (rate == -1 or 0 <= rate <= 1):
            return None if rate == -1 else rate
    raise ValueError(f'must be a share from 0 to 1, such as "0.3", or -1, not {str(value)[:40]!r}')


class Policy(Foreign):
    execution_mode: Annotated[Literal["Sync", "Async"], BeforeValidator(_mode)] = "Sync"
    enable_job_restart: bool = False
    max_num_of_job_restart: NonNegative = 3
    enable_log_hang_detection: bool = False
    log_hang_interval_in_seconds: Positive = 1800
    enable_pod_completed_detection: bool = False
    pod_completed_interval_in_seconds: Positive = 600
    max_num_of_same_error: Annotated[int, Field(ge=-1, le=2**31 - 1)] = 10
    max_tolerated_failure_rate: Annotated[float | None, BeforeValidator(_rate)] = None
    enable_log_direct_to_nas: bool = False
    fault_tolerant_policy: Literal["OnFailure", "ExitCodeAndErrorMsg", "Never"] = "OnFailure"

    def flags(self) -> list[str]:
        """Returns the flags that AIMaster's operator would pass to an AIMaster."""
        given = self.model_dump(by_alias=True, exclude_unset=True, exclude_none=True)
        return [
            f"--{flags[0]}={str(value).lower() if isinstance(value, bool) else value}"
            for field, flags in _FLAGS.items()
            if (value := given.get(field)) is not None
        ]


class Settings:
    """A policy, and the path at which each part of it was written."""

    def __init__(self, job: Translation, policy: Policy | None, at: Path) -> None:
        self._job, self._at = job, at
        self._given: Json = policy.model_dump(by_alias=True, exclude_unset=True) if policy else {}
        self._origins = {field: (*at, field) for field in self._given}
        self.exist = policy is not None

    def read_flags(self, words: list[str], at: Path, *, passed_on: bool) -> None:
        """Reads flags; a later flag wins. With `passed_on`, the user's AIMaster may know more."""
        for position, word in enumerate(words):
            if not word.startswith("--"):
                continue
            flag, equals, text = word[2:].partition("=")
            following = words[position + 1 : position + 2]
            if not equals:
                text = following[0] if following and not following[0].startswith("--") else "true"
            if field := _FIELDS.get(flag.lower().replace("_", "-")):
                self._given[field] = _value(field, flag, text.strip("'\""), at)
                self._origins[field], self.exist = at, True
            elif close := get_close_matches(flag, list(_FIELDS), 1, cutoff=0.85):
                problem = f"--{flag} is not a flag of the monitor; did you mean --{close[0]}?"
                self._job.warn(at, problem)
            elif not passed_on:
                self._job.warn(at, f"--{flag} changes nothing: it is not a flag of the monitor")

    def apply(self, roles: dict[str, Json]) -> None:
        """Sets `spec.monitor`. `roles` are the training roles of the native job."""
        given = {field: value for field, value in self._given.items() if value is not None}
        policy = load(Policy, given, self._at)
        is_sync = policy.execution_mode == "Sync"
        self._put("restartScope", "Group" if is_sync else "Replica", "executionMode")
        self._put("jobRestart", policy.enable_job_restart, "enableJobRestart")
        for ours, (switch, field) in _SWITCHED.items():
            if not given.get(switch):
                self._warn_ignored(field, f"{switch} is not true")
            elif not (is_sync or ours == "maxJobRestarts"):
                self._warn_ignored(switch, "it is for executionMode Sync")
            else:
                self._put(ours, policy.dump()[field], field)
        if policy.max_num_of_same_error >= 0:
            self._put("maxSameError", policy.max_num_of_same_error, "maxNumOfSameError")
        self._put("maxFailureRate", policy.max_tolerated_failure_rate, "maxToleratedFailureRate")
        if policy.enable_log_direct_to_nas:
            self._put("logFolder", self._log_directory(roles), "enableLogDirectToNas")
        self._retry(policy, roles)

    def _retry(self, policy: Policy, roles: dict[str, Json]) -> None:
        """Sets the restart policies. Such files say Never, because the AIMaster retries."""
        retries = policy.enable_job_restart or policy.execution_mode == "Async"
        theirs = policy.fault_tolerant_policy.removesuffix("AndErrorMsg")
        for role in roles.values() if retries else ():
            if role["restartPolicy"] == "Never" or "faultTolerantPolicy" in self._given:
                role["restartPolicy"] = theirs
        if not retries and any(role["restartPolicy"] != "Never" for role in roles.values()):
            why = "Sync restarts the whole job, if enableJobRestart is true"
            at = self._origins.get("enableJobRestart", self._at)
            self._job.warn(at, f"no failure is retried: {why}")

    def _log_directory(self, roles: dict[str, Json]) -> str:
        first, *rest = map(_shared_directories, roles.values())
        for directory in first:
            if all(directory in other for other in rest):
                return f"{directory.rstrip('/')}/logs"
        problem = "no NFS, claim, CSI or host volume is mounted at one path in every replica"
        self._job.warn(self._origins["enableLogDirectToNas"], f"{problem}, so logs go to ./logs")
        return "logs"

    def _put(self, ours: str, value: object, field: str) -> None:
        self._job.put(f"monitor.{ours}", value, self._origins.get(field, self._at))

    def _warn_ignored(self, field: str, why: str) -> None:
        if field in self._given:
            named = "" if self._origins[field][-1] == field else f"--{_FLAGS[field][0]} "
            self._job.warn(self._origins[field], f"{named}changes nothing: {why}")


def _value(field: str, flag: str, text: str, at: Path) -> object:
    value: object = text
    if field.startswith("enable"):
        value = _BOOLEANS.get(text.lower(), text)
    elif text.isascii() and text.removeprefix("-").isdecimal() and len(text) < 20:
        value = int(text)
    try:
        load(Policy, {field: value})
    except FieldError as error:
        raise FieldError(at, f"--{flag} {error.problem}") from None
    return value


def _shared_directories(role: Json) -> list[str]:
    """Returns the mount paths of the role's writable volumes that other pods can share."""
    spec, name = role["template"]["spec"], role.get("mainContainer")
    main = next((c for c in spec["containers"] if c.get("name") == name), spec["containers"][0])
    mounts = [m for m in main.get("volumeMounts") or () if not m.get("readOnly")]
    return [
        mount["mountPath"]
        for kind in _SHARED_VOLUMES
        for volume in spec.get("volumes") or ()
        for mount in mounts
        if mount["name"] == volume["name"] and _is_writable(volume.get(kind))
    ]


def _is_writable(source: object) -> bool:
    return isinstance(source, dict) and not source.get("readOnly")
