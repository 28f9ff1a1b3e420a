"""Two things about the script's loop that only its bytecode tells.

A wrong answer costs some time, and never changes what is saved or restored.
"""

from __future__ import annotations

import dis
import inspect
from types import FrameType


def _script_frame(frame: FrameType | None) -> FrameType | None:
    """Past the generators that wrap the loop, such as a progress bar."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame


def is_leaving_loop(frame: FrameType | None) -> bool:
    """Whether `break` or `return`, and not an exception, is dropping a loop's iterator."""
    if (frame := _script_frame(frame)) is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")


def uses_last_batch(frame: FrameType | None) -> bool:
    """Whether code after the loop over batches may read a variable that this loop sets."""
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
