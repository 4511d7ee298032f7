"""The check of an engine's virtualenv. `describe` runs there, and so this module imports no more than it has."""

import importlib

from rlx.doctor.finding import Finding


def describe(name: str, package: str, device: str, trainer_collectives: str) -> Finding:
    """Import the engine, compute on the device with its torch, and compare its NCCL with the trainer's."""
    import torch

    from rlx.generation.base import collectives

    version = importlib.import_module(package).__version__
    torch.ones(1, device=device).sum().item()
    details = {"version": version, "torch": str(torch.__version__), "collectives": collectives(device)}
    summary = f"{package} {version}, torch {details['torch']}, {details['collectives']}"
    if details["collectives"] == trainer_collectives:
        return Finding("ok", summary, details=details)
    remedy = (
        "Weights would reach an engine on other GPUs through files, which is slow. Install the engine's torch into "
        f"rlx's virtualenv, or build both anew with `make install {name}`."
    )
    return Finding("warning", f"{summary}; the trainer has {trainer_collectives}", remedy, details)
