"""The file of a frozen step.

| Bytes | Content                                          |
|-------|--------------------------------------------------|
| 8     | `MAGIC`                                          |
| 4     | the format's version                             |
| 8, 8  | the sizes of the program and of the weights      |
| 32    | the SHA-256 of all that follows                  |
| any   | the program, as JSON                             |
| any   | the weights, end to end                          |

Numbers are little-endian.
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
import uuid
from pathlib import Path
from typing import BinaryIO

from unpadded.export.document import bytes_of, decode_program, encode_program
from unpadded.export.fields import require
from unpadded.export.program import FrozenProgram

# As in PNG, a transfer that takes the file for text changes these bytes.
MAGIC, VERSION = b"\x89STEP\r\n\x1a", 1
MAX_PROGRAM_BYTES = 2**22
HEADER = struct.Struct("<8sIQQ32s")


def to_bytes(program: FrozenProgram) -> bytes:
    text = json.dumps(encode_program(program), separators=(",", ":")).encode()
    return assemble(text, b"".join(map(bytes_of, program.weights)))


def assemble(text: bytes, weights: bytes) -> bytes:
    body = text + weights
    return (
        HEADER.pack(MAGIC, VERSION, len(text), len(weights), hashlib.sha256(body).digest()) + body
    )


def read(file: BinaryIO) -> FrozenProgram:
    header = file.read(HEADER.size)
    require(header.startswith(MAGIC), "it is not a file that FrozenStep.save wrote")
    require(len(header) == HEADER.size, "it is cut short")
    _, version, text_bytes, weight_bytes, digest = HEADER.unpack(header)
    require(
        version == VERSION,
        f"it has format {version}, and this release reads format {VERSION}. Upgrade unpadded",
    )
    expected, actual = HEADER.size + text_bytes + weight_bytes, file.seek(0, os.SEEK_END)
    require(actual == expected, f"it has {actual:,} bytes, but should have {expected:,}")
    require(text_bytes <= MAX_PROGRAM_BYTES, f"its program is over {MAX_PROGRAM_BYTES:,} bytes")
    file.seek(HEADER.size)
    body = file.read()
    require(hashlib.sha256(body).digest() == digest, "it has changed since it was saved")
    return decode_program(json.loads(body[:text_bytes]), memoryview(body)[text_bytes:])


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
