"""How near a run comes to the best rate at which this device multiplies matrices."""

import time

import torch
import transformers
from trainers import Run

from rlx.cpu.matmul import linear


def matrix_rate() -> float:
    """Floating-point operations a second, in the precision that the runs compute in."""
    device, dtype, size = ("cuda", torch.bfloat16, 8192) if torch.cuda.is_available() else ("cpu", torch.float32, 2048)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    best = float("inf")
    for multiply in [linear, torch.nn.functional.linear] * 5:
        start = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    del matrix
    torch.cuda.empty_cache()  # the trainers need the GPU to themselves
    return 2 * size**3 / best


def needed_operations(model: str, run: Run) -> float:
    """The operations that an rlx run needs: for each distinct token, one pass to sample and two to train.

    The head counts for sampled tokens only, and attention not at all.
    """
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    body, head = module.num_parameters(exclude_embeddings=True), module.get_output_embeddings().weight.numel()
    if module.get_output_embeddings().weight is not module.get_input_embeddings().weight:
        body -= head
    return (2 + 6) * (body * run.total("tokens/computed") + head * run.total("tokens/generated"))
