import re
import struct
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FILE_HEADER, BLOCK, CHUNK_HEADER, WHOLE, LAST = 7, 32768, 7, 1, 4


def examples(page):
    """The page's code blocks that open with a file name."""
    return dict(re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL))


def wandb_records(out):
    """What the real client wrote offline, for each start."""
    record = pytest.importorskip("wandb.proto.wandb_internal_pb2").Record
    files = sorted(out.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    return [[record.FromString(entry) for entry in _leveldb_log(file.read_bytes())] for file in files]


def _leveldb_log(data):
    position, entry = FILE_HEADER, b""
    while position + CHUNK_HEADER <= len(data):
        if (left := BLOCK - position % BLOCK) < CHUNK_HEADER:
            position += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        position += CHUNK_HEADER + size
        entry += data[position - size : position]
        if kind in (WHOLE, LAST):
            yield entry
            entry = b""
