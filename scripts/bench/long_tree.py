"""Peak memory of one training step on a single tree, with a tiny model and a large vocabulary."""

import argparse
import asyncio
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import transformers

from rlx.algorithms.losses import PolicyLoss
from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.policy.fsdp import FsdpPolicy
from rlx.records import Batch, TokenSequence, TrainingSample

VOCABULARY_SIZE = 150_000
BRANCHES = 8


def peak_gb() -> float:
    on_gpu = torch.cuda.is_available()
    return (
        torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    ) / 1e9


async def train(folder: str, tokens: int) -> None:
    """Half of the tokens are a prompt, and the rest are its answers, all of them trained."""
    rng = np.random.default_rng(0)
    answer = tokens // 2 // BRANCHES
    prompt = rng.integers(VOCABULARY_SIZE, size=tokens // 2)
    ones = np.ones(answer, np.float32)
    sequences = [
        np.append(prompt, rng.integers(VOCABULARY_SIZE, size=answer)).astype(np.int32) for _ in range(BRANCHES)
    ]
    samples = [
        TrainingSample([TokenSequence(ids, np.arange(len(ids)) >= len(prompt))], ones, ones) for ids in sequences
    ]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    policy = FsdpPolicy(
        PolicyConfig(micro_batch_tokens=tokens),
        model=ModelConfig(name=folder),
        optim=OptimConfig(),
        seed=0,
        device=device,
    )
    await policy.start()
    before, start = peak_gb(), time.monotonic()
    scores = await policy.accumulate(Batch(samples), PolicyLoss(tokens))
    await policy.step(1e-3)
    print(
        f"{scores.tokens_computed:>6} tokens: peak {peak_gb():.2f} GB, {peak_gb() - before:.2f} above the model, "
        f"in {time.monotonic() - start:.0f} s. Its logits would take {tokens / 2 * VOCABULARY_SIZE * 4 / 1e9:.1f} GB."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="*", default=[3200, 8000, 16000, 32000])
    parser.add_argument("--model", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.model:
        asyncio.run(train(options.model, *options.tokens))
        return
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY_SIZE, max_position_embeddings=2**17, tie_word_embeddings=True, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        for tokens in options.tokens:  # each in a process of its own, which has its own peak
            subprocess.run([sys.executable, __file__, str(tokens), "--model", folder], check=True)


if __name__ == "__main__":
    main()
