"""Scalars in TensorBoard's event files: protobuf messages, each after its length, both with a masked CRC-32C.

The libraries that write these import PyTorch or TensorFlow wherever one is installed, at 200 MB and over a second.
"""

import secrets
import struct
import time
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

_CRC_TABLE = [reduce(lambda crc, _: crc >> 1 ^ 0x82F63B78 * (crc & 1), range(8), byte) for byte in range(256)]

# Field numbers in the messages Event, SessionLog, Summary and Summary.Value.
WALL_TIME, STEP, FILE_VERSION, SUMMARY, SESSION_LOG = 1, 2, 3, 5, 7
STATUS, START = 1, 1
VALUE, TAG, SIMPLE_VALUE = 1, 1, 2
VARINT, DOUBLE, SIZED, FLOAT = 0, 1, 2, 5


def _checked(data: bytes) -> bytes:
    crc = reduce(lambda crc, byte: crc >> 8 ^ _CRC_TABLE[(crc ^ byte) & 0xFF], data, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, kind: int, data: bytes) -> bytes:
    return _varint(number << 3 | kind) + (_varint(len(data)) if kind == SIZED else b"") + data


class EventFile:
    """Goes on after `step`. TensorBoard hides what earlier files in the folder say of later steps."""

    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{secrets.token_hex(2)}"
        self._append(0, _field(FILE_VERSION, SIZED, b"brain.Event:2"))
        self._append(step + 1, _field(SESSION_LOG, SIZED, _field(STATUS, VARINT, _varint(START))))

    def write(self, step: int, scalars: Mapping[str, float]) -> None:
        values = (
            _field(TAG, SIZED, tag.encode()) + _field(SIMPLE_VALUE, FLOAT, struct.pack("<f", min(value, 3e38)))
            for tag, value in scalars.items()
        )
        self._append(step, _field(SUMMARY, SIZED, b"".join(_field(VALUE, SIZED, value) for value in values)))

    def _append(self, step: int, content: bytes) -> None:
        event = (
            _field(WALL_TIME, DOUBLE, struct.pack("<d", time.time())) + _field(STEP, VARINT, _varint(step)) + content
        )
        with self._path.open("ab") as stream:
            stream.write(_checked(struct.pack("<Q", len(event))) + _checked(event))
