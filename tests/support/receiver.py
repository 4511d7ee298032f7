"""The receiving end of a weight sync, for a process of its own."""

import torch

from rlx.generation.receiving import Receiver, encode_message


class KeepingReceiver:
    def __init__(self):
        self._receiver = Receiver()

    def receive(self, message, device):
        """The tensors, on the host, and the checksums that an engine would report."""
        received = {}
        sums = self._receiver.receive(message, torch.device(device), received.update)
        self._receiver.receive(encode_message(None, 0), torch.device(device), received.update)
        return {name: tensor.cpu() for name, tensor in received.items()}, sums
