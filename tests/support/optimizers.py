"""Optimizers as users write them."""

import torch


class Lamb(torch.optim.Optimizer):
    """It reads each parameter's norm, counts in Python, replaces its state's tensors, and keeps some in a list."""

    def __init__(self, params, lr, betas=(0.8, 0.95), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                state, (first, second) = self.state[p], group["betas"]
                mean, square = state.get("moments", [0, 0])
                state["moments"] = [first * mean + (1 - first) * p.grad, second * square + (1 - second) * p.grad**2]
                state["largest"] = max(state.get("largest", 0.0), p.norm().item())
                update = state["moments"][0] / (state["moments"][1].sqrt() + 1e-3) + group["weight_decay"] * p
                p -= group["lr"] / group["steps"] * state["largest"] / (update.norm() + 1e-3) * update


class GloballyNormalized(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        pairs = [(p, group["lr"]) for group in self.param_groups for p in group["params"]]
        norm = sum(p.grad.square().sum() for p, _ in pairs).sqrt()
        for p, lr in pairs:
            p -= lr * p.grad / norm


class Forgetful(torch.optim.SGD):
    """It counts its steps where no checkpoint looks."""

    def __init__(self, params, **arguments):
        super().__init__(params, **arguments)
        self.count = 0

    def step(self):
        self.count += 1
        for group in self.param_groups:
            group["lr"] /= self.count
        super().step()
