"""Engines that only keep the weights that they are sent, and that fail where a test tells them to."""

import asyncio
import os
import signal
import threading

import torch

from rlx.errors import BroadcastError
from rlx.generation.base import EngineCapabilities
from rlx.generation.receiving import Receiver, encode_message


class FragileEngine:
    """It receives as a worker of an external engine does. It imports no model, so that it starts quickly."""

    def __init__(self):
        self._receiver, self._weights = Receiver(), {}
        self._fault, self._buckets = None, 0

    def start(self):
        return EngineCapabilities("")

    def fail(self, bucket, moment, how):
        """`how` names a signal, or is `block` for a wait during which it still sends heartbeats."""
        self._fault = bucket, moment, how

    def weights(self):
        return {name: tensor.numpy() for name, tensor in self._weights.items()}

    def pause(self):
        self._weights, self._buckets = {}, 0

    async def load_weights(self, update):
        self._buckets += 1
        receipt = await asyncio.to_thread(self._receive, encode_message(update.buckets[0], update.receiver))
        if isinstance(receipt, str):
            raise BroadcastError(receipt)
        return [receipt]

    def resume(self, version):
        self._receiver.receive(encode_message(None, 0), torch.device("cpu"), self._load)

    def close(self):
        pass

    def _receive(self, message):
        self._fail_at("before")
        return self._receiver.receive(message, torch.device("cuda" if torch.cuda.is_available() else "cpu"), self._load)

    def _load(self, pairs):
        self._fail_at("during")  # the next bucket is arriving
        self._weights |= {name: tensor.cpu() for name, tensor in pairs}

    def _fail_at(self, moment):
        if self._fault and self._fault[:2] == (self._buckets, moment):
            if self._fault[2] == "block":
                threading.Event().wait()
            os.kill(os.getpid(), signal.Signals[self._fault[2]])
