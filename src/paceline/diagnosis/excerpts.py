"""Shortens a traceback or a stack to the user's own frames and the innermost frame."""

import re
from collections.abc import Sequence

_LIBRARY = re.compile(r"/(?:site|dist)-packages/|/lib(?:64)?/python3|^<frozen ")
_LIBRARY_DIRECTORY = re.compile(r".*(?:-packages|/lib(?:64)?/python3[^/]*)/")
_FRAME = re.compile(r'  File "(.*)", line (.*)((?:\n    .*)*)\n?')
_OWN_FRAMES, _TEXT_LINES, _LINE_WIDTH = 3, 6, 300


def is_own(file: str) -> bool:
    return not _LIBRARY.search(file)


def short_path(file: str) -> str:
    return file if is_own(file) else _LIBRARY_DIRECTORY.sub("", file)


def frames_to_show(files: Sequence[str]) -> list[int]:
    """Returns the positions of the frames to show. The innermost frame comes last."""
    own = [at for at, file in enumerate(files) if is_own(file)][-_OWN_FRAMES:]
    # Without own frames, the program itself is installed, so its last frames are shown.
    return sorted({*own, *range(len(files))[-1 if own else -_OWN_FRAMES :]})


def shorten_trace(trace: str) -> list[str]:
    frames = list(_FRAME.finditer(trace))
    if not frames:
        return _shorten(trace)
    step = -1 if "most recent call first" in trace else 1
    shown = frames_to_show([frame[1] for frame in frames[::step]])
    kept = sorted(range(len(frames))[::step][at] for at in shown)
    before = trace[: frames[0].start()]
    # A trace whose beginning was not kept may begin in the middle of a line.
    lines = _shorten(before) if "most recent call" in before else ["  ..."] * bool(before)
    for previous, at in zip([-1, *kept], kept, strict=False):
        file, place, code = frames[at].groups()
        lines += ["  ..."] if at > previous + 1 and lines[-1:] != ["  ..."] else []
        lines += [f'  File "{short_path(file)}", line {place}', *_shorten(code)[:1]]
    return lines + _shorten(trace[frames[-1].end() :])


def _shorten(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip(" ^~")]
    lines = [line[:_LINE_WIDTH] + "..." * bool(line[_LINE_WIDTH:]) for line in lines]
    half = _TEXT_LINES // 2
    return [*lines[:half], "...", *lines[-half:]] if lines[_TEXT_LINES + 1 :] else lines
