"""The receiving end of a weight sync, for a process of its own."""

import torch

from rlx.generation.receiving import receive


class Receiver:
    def receive(self, message, device):
        """The tensors, on the host, and the checksums that an engine would report."""
        received = {}
        sums = receive(message, torch.device(device), received.update)
        return {name: tensor.cpu() for name, tensor in received.items()}, sums
