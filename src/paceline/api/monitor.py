"""`spec.monitor`: timeouts and failure limits of a running job. See `docs/guides/recovery.md`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, SerializerFunctionWrapHandler, model_serializer

from paceline.api import patterns
from paceline.api.model import Model, NonNegative, Positive, matching

_Pattern = Annotated[str, Field(min_length=1, max_length=1000)]
_Kind = Annotated[
    str, matching(r"[A-Za-z][A-Za-z0-9]{0,62}", "use one word of letters and digits, like BadData")
]
_Directory = Annotated[str, matching(r"[^\0]+", "name a directory")]


class Rule(Model):
    pattern: Annotated[_Pattern, AfterValidator(patterns.check)] = Field(
        description="A regular expression, searched for in a failed rank's last output."
    )
    kind: _Kind | None = Field(default=None, description="What to call the cause, in one word.")
    advice: Annotated[str, Field(max_length=1000)] | None = Field(
        default=None, description="What to try, for `paceline why`."
    )
    retry: bool | None = Field(
        default=None, description="Whether a retry can help. Unset leaves it to restartPolicy."
    )


class Monitor(Model):
    hang_timeout_seconds: Positive | None = Field(
        default=None, description="A round fails when no rank has shown progress for this long."
    )
    finish_timeout_seconds: Positive | None = Field(
        default=None,
        description="A round fails when it continues this long after a replica has finished.",
    )
    restart_scope: Literal["Group", "Replica"] | None = Field(
        default=None,
        description="What restarts after a failure: every replica, or only the one that failed. "
        "Unset means the framework's default.",
    )
    in_place: bool | None = Field(
        default=None,
        description="Whether the other ranks of a paceline.train job keep running when a rank is "
        "lost or the job is resized. Unset means that they do, except with NCCL.",
    )
    job_restart: bool = Field(
        default=True, description="Whether a failure may restart the whole group."
    )
    max_job_restarts: NonNegative | None = Field(
        default=None, description="How often failures may restart the whole group."
    )
    max_failure_rate: Annotated[float, Field(ge=0, le=1)] | None = Field(
        default=None, description="Fails the job once a greater share of its replicas has failed."
    )
    max_same_error: NonNegative | None = Field(
        default=None, description="How often the same error is retried without progress."
    )
    fail_fast: bool | None = Field(
        default=None,
        description="Fails the job on an exception that repeats without progress. "
        "Unset means only on a programming error, such as a NameError.",
    )
    node_failure_limit: NonNegative | None = Field(
        default=None,
        description="A node is avoided after this many failures on it. Unset means 2; 0, never.",
    )
    log_folder: _Directory | None = Field(
        default=None, description="A shared directory to which each replica also writes its output."
    )
    progress_pattern: Annotated[_Pattern, AfterValidator(patterns.check_progress)] | None = Field(
        default=None, description="A regular expression that finds the step in a line of output."
    )
    rules: Annotated[list[Rule], AfterValidator(patterns.check_together)] = Field(
        default_factory=list,
        max_length=100,
        description="Your own causes of failure, tried before the built-in causes.",
    )

    @model_serializer(mode="wrap")
    def _without_defaults(self, write: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leaves out two defaults, because served jobs have stored digests of this form."""
        defaults: list[tuple[str, Any]] = [("jobRestart", True), ("rules", [])]
        return {key: value for key, value in write(self).items() if (key, value) not in defaults}
