"""What runs in SGLang's own processes: its server, with arguments from standard input, and rlx's weight loader."""

import json
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlx.generation.receiving import Receiver, digest

_receiver = Receiver()
_waiting: dict[str, Tensor] = {}  # see _load_in_pairs


def load(model: Any, named: list[tuple[str, Tensor]]) -> None:
    """An empty message asks for the digest. An error is answered too, since raising it would end the server."""
    from sglang.srt.distributed.parallel_state import get_tp_group

    [(name, carrier)] = named
    message, reply = json.loads(name)
    answer: Any = None
    error = None
    try:
        if message:
            answer = _receiver.receive(message, carrier.device, partial(_load_in_pairs, model))
        else:
            answer = _end_update(model)
    except Exception:
        error = traceback.format_exc()
    workers = get_tp_group()
    answers = workers.all_gather_object([answer, error])
    if workers.rank_in_group == 0:  # the others may be on nodes that do not see the file
        Path(reply).write_text(json.dumps(answers))


def _end_update(model: Any) -> int:
    if _waiting:  # of a family that has no such partners
        model.load_weights([(name, _waiting.pop(name)) for name in list(_waiting)])
    found = digest(model)
    torch.cuda.empty_cache()  # the cache is about to need the memory that the buckets took
    return found


def _load_in_pairs(model: Any, pairs: list[tuple[str, Tensor]]) -> None:
    """Holds a latent attention's query projection back until its partner has come.

    SGLang fuses the two, and several of its families drop both in silence unless one call brings them together.
    """
    _waiting.update(pairs)
    ready = [name for name in _waiting if name.replace(".q_a_proj.", ".kv_a_proj_with_mqa.") in _waiting]
    if ready:
        model.load_weights([(name, _waiting.pop(name)) for name in ready])


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    launch_server(ServerArgs(**json.load(sys.stdin)))
