"""Errors whose text is for the user, who never sees them as a traceback."""


class PacelineError(Exception):
    """An operation failed although the request was valid."""

    exit_code = 1


class InputError(PacelineError):
    """The request is wrong. The text names the cause and the fix."""

    exit_code = 2


class NotFoundError(InputError):
    """The request names a job that does not exist."""


class WaitTimeoutError(PacelineError, TimeoutError):
    """A wait has timed out. The job keeps running."""


class FieldError(InputError, ValueError):
    """One field of a job is wrong. Whoever read the job from a file adds the file and line.

    It is a ValueError so that pydantic, when a validator raises it, says in which model that was.
    """

    def __init__(self, path: tuple[str | int, ...], problem: str, job: int | None = None) -> None:
        super().__init__(f"{spell(path)}: {problem}" if path else problem)
        self.path, self.problem, self.job = path, problem, job

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.path, self.problem, self.job)


def spell(path: tuple[str | int, ...]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(parts).removeprefix(".")
