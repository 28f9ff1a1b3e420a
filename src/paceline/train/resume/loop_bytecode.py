"""Reads the bytecode of the script's loop. Nothing here changes what is saved."""

from __future__ import annotations

import dis
import functools
import inspect
from types import CodeType, FrameType


def _script_frame(frame: FrameType | None) -> FrameType | None:
    """Skips the frames of generators that wrap the loop, such as a progress bar."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_leaving_loop(frame: FrameType | None) -> bool:
    """Returns whether `break` or `return`, and not an exception, drops the loop's iterator."""
    if (frame := _script_frame(frame)) is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def looks_for_last_batch(frame: FrameType | None) -> bool:
    """Returns whether the caller of `len` uses it as in `i + 1 == len(loader)`."""
    while frame and frame.f_code.co_name == "__len__":
        frame = frame.f_back
    return frame is not None and _is_compared(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=64)
def _is_compared(code: CodeType, call: int) -> bool:
    later = [each for each in dis.get_instructions(code) if each.offset > call]
    if dis.opname[code.co_code[call]] == "PRECALL":  # Python 3.11 makes some calls there
        del later[0]
    use = next(each for each in later if not each.opname.startswith(("LOAD", "EXTENDED")))
    if use.opname == "BINARY_MODULO" or use.argrepr == "%":
        return "enumerate" in code.co_names
    return use.opname in ("COMPARE_OP", "BINARY_SUBTRACT") or use.argrepr == "-"


def uses_last_batch(frame: FrameType | None) -> bool:
    """Returns whether code after the loop over batches may read a variable of that loop."""
    if (frame := _script_frame(frame)) is None:
        return True
    code = list(dis.get_instructions(frame.f_code))
    loops = [range(each.offset, each.argval) for each in code if each.opname == "FOR_ITER"]
    around = [loop for loop in loops if frame.f_lasti in loop]
    inner = [loop for loop in loops if around and loop.start in around[-1][1:]]

    def names(verb: str, where: range) -> set[object]:
        found = [
            each.argval
            for each in code
            if each.offset in where and verb in each.opname and "CONST" not in each.opname
        ]
        return {name for each in found for name in (each if type(each) is tuple else [each])}

    return not inner or any(
        names("STORE", loop) & names("LOAD", range(loop.stop, around[-1].stop)) for loop in inner
    )
