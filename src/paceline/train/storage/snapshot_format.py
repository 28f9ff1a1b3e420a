"""Reads the file of a snapshot without PyTorch.

A file has a page with a header, which is written last, and then a packed value. A packed value has
the length of its head, the head, and the bytes of its tensors. The head is a pickle as `torch.save`
would write it, then a table of the tensors' offsets, and the length of that table.
"""

from __future__ import annotations

import json
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from .save_id import Metadata, SaveId, parse_save_id

VERSION = 2  # version 1 has no table, so only PyTorch can turn it into a checkpoint
HEADER_BYTES = 4096
HEADER_LENGTH, LENGTH = struct.Struct("<I"), struct.Struct("<Q")
_ALIGNMENT = 64
_BLOCK_BYTES = 16 << 20
_ZIP_HEADER_BYTES, _ZIP64_BYTES, _PADDING = 30, 20, struct.Struct("<2sH")


class Header(NamedTuple):
    path: Path
    version: int
    save_id: SaveId
    piece: str
    metadata: Metadata


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def read_header(path: Path) -> Header | None:
    """Returns the header of a file, or None unless the file holds a complete snapshot."""
    try:
        with path.open("rb", buffering=0) as file:
            found = json.loads(file.read(*HEADER_LENGTH.unpack(file.read(HEADER_LENGTH.size))))
        if found["version"] > VERSION or path.stat().st_size < HEADER_BYTES + found["bytes"]:
            return None
    except (OSError, ValueError, struct.error):
        return None
    save_id, metadata = parse_save_id(found["stamp"]), found.get("facts", {})
    return Header(path, found["version"], save_id, found["piece"], metadata)


def headers(directory: Path) -> list[Header]:
    return [header for path in sorted(directory.glob("*.[01]")) if (header := read_header(path))]


def convert(snapshot: Path, target: Path) -> None:
    """Writes the archive that `torch.save` would write for the snapshot's value."""
    with snapshot.open("rb") as source, target.open("wb") as file:
        source.seek(HEADER_BYTES)
        head = source.read(*LENGTH.unpack(source.read(LENGTH.size)))
        table_at = -LENGTH.size - LENGTH.unpack(head[-LENGTH.size :])[0]
        data_at = HEADER_BYTES + aligned(LENGTH.size + len(head))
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
    """Opens an entry whose data is aligned, so that `torch.load` can map the tensor."""
    start = position + _ZIP_HEADER_BYTES + len(name) + _PADDING.size + _ZIP64_BYTES
    entry, gap = zipfile.ZipInfo(name), aligned(start) - start
    entry.extra = _PADDING.pack(b"FB", gap) + bytes(gap)
    return archive.open(entry, "w", force_zip64=True)
