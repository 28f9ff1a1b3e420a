"""The file of a snapshot, for code that must do without PyTorch.

A file is a page with a label, and then a packed value. A packed value is the length of its head,
the head, and the bytes of its tensors. The head is a pickle as `torch.save` would write it,
followed by a table of where those bytes are, and the length of that table.
"""

from __future__ import annotations

import json
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from .stamps import Facts, Stamp, stamp_in

VERSION = 2  # version 1 has no table, so only PyTorch can turn it into a checkpoint
LABEL_BYTES = 4096
LABEL_LENGTH, LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_ALIGNMENT = 64
_BLOCK_BYTES = 16 << 20
_ZIP_HEADER_BYTES, _ZIP64_BYTES, _PADDING = 30, 20, struct.Struct("<2sH")


class Label(NamedTuple):
    path: Path
    version: int
    stamp: Stamp
    piece: str
    facts: Facts


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def label_of(path: Path) -> Label | None:
    """None unless the file holds a whole snapshot."""
    try:
        with path.open("rb", buffering=0) as file:
            found = json.loads(file.read(*LABEL_LENGTH.unpack(file.read(LABEL_LENGTH.size))))
        if found["version"] > VERSION or path.stat().st_size < LABEL_BYTES + found["bytes"]:
            return None
    except (OSError, ValueError, struct.error):
        return None
    stamp, facts = stamp_in(found["stamp"]), found.get("facts", {})
    return Label(path, found["version"], stamp, found["piece"], facts)


def labels(folder: Path) -> list[Label]:
    return [label for path in sorted(folder.glob("*.[01]")) if (label := label_of(path))]


def convert(snapshot: Path, target: Path) -> None:
    """Writes the archive that `torch.save` would write for the snapshot's value."""
    with snapshot.open("rb") as source, target.open("wb") as file:
        source.seek(LABEL_BYTES)
        head = source.read(*LENGTH.unpack(source.read(LENGTH.size)))
        table_at = -LENGTH.size - LENGTH.unpack(head[-LENGTH.size :])[0]
        data_at = LABEL_BYTES + aligned(LENGTH.size + len(head))
        with zipfile.ZipFile(file, "w") as archive:
            # `torch.load` warns of any protocol but 2, and an unpickler needs none to be named.
            archive.writestr("archive/data.pkl", b"\x80\x02" + head[2:table_at])
            archive.writestr("archive/version", "3\n")
            for key, (offset, size) in json.loads(head[table_at : -LENGTH.size]).items():
                source.seek(data_at + offset)
                with _aligned_entry(archive, f"archive/data/{key}", file.tell()) as entry:
                    for done in range(0, size, _BLOCK_BYTES):
                        entry.write(source.read(min(_BLOCK_BYTES, size - done)))


def _aligned_entry(archive: zipfile.ZipFile, name: str, position: int) -> Any:
    """So that `torch.load` can map the tensor."""
    start = position + _ZIP_HEADER_BYTES + len(name) + _PADDING.size + _ZIP64_BYTES
    entry, gap = zipfile.ZipInfo(name), aligned(start) - start
    entry.extra = _PADDING.pack(b"FB", gap) + bytes(gap)
    return archive.open(entry, "w", force_zip64=True)
