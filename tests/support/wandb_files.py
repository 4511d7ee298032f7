"""Reads what the W&B client wrote offline."""

import json
import struct
from pathlib import Path

_BLOCK, _HEAD = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log of protobuf records, after a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pieces = path.read_bytes(), _HEAD, b""
    while position + _HEAD <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + _HEAD : position + _HEAD + length]
        position += _HEAD + length
        if (left := -position % _BLOCK) < _HEAD:
            position += left
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def logged(folder):
    """The runs that were opened, and the reward at each step."""
    found = [record for path in sorted(Path(folder).glob("wandb/offline-*/*.wandb")) for record in records(path)]
    rewards = [
        (record.history.step.num, json.loads(item.value_json))
        for record in found
        for item in record.history.item
        if "train/reward" in (item.key, *item.nested_key)
    ]
    return [record.run for record in found if record.HasField("run")], rewards
