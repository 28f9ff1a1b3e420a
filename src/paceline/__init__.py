"""Paceline runs distributed training jobs and keeps them training.

The public surface is the command line, the manifest and `JobBuilder`. Every module is internal.
"""

__version__ = "0.1.0"
__all__ = ["JobBuilder"]

# Every command and supervisor comes through here, so nothing is imported until it is asked for.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from paceline.api.builder import JobBuilder
else:

    def __getattr__(name):
        if name != "JobBuilder":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from paceline.api.builder import JobBuilder

        return JobBuilder
