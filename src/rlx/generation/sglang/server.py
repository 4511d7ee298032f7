"""What runs in SGLang's own processes: its server, with arguments from standard input, and rlx's weight loader."""

import json
import sys
import traceback
from pathlib import Path
from typing import Any

from torch import Tensor

from rlx.generation.receiving import digest, receive


def load(model: Any, named: list[tuple[str, Tensor]]) -> None:
    """An empty message asks for the digest. An error is answered too, since raising it would end the server."""
    [(name, carrier)] = named
    message, reply = json.loads(name)
    try:
        answer: Any = receive(message, carrier.device, model.load_weights) if message else digest(model)
    except Exception:
        answer = traceback.format_exc()
    Path(reply).write_text(json.dumps(answer))


if __name__ == "__main__":
    from sglang.srt.entrypoints.http_server import launch_server
    from sglang.srt.server_args import ServerArgs

    launch_server(ServerArgs(**json.load(sys.stdin)))
