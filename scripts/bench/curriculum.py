"""Counts the tokens sampled until a tiny model reaches a reward, with and without `algorithm.curriculum`.

Each of 32 prompts has one right answer, which the model can find only by trying. For half of them that is one of its
4 words, and for the others a word that it cannot write. Every answer is one token, so lengths favour neither side.
The reward is the mean of 32 sampled answers to each solvable prompt, every 4 steps.
"""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import rlx

TASKS, TARGET, MOST_STEPS = 32, 0.8, 1000
WORDS = list("abcd")


class Lookup(rlx.Env):
    """This environment validates on those of its training tasks that can be solved."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def generate(self, split: str) -> Iterator[dict[str, str]]:
        answers = [WORDS[number % len(WORDS)] for number in range(TASKS // 2)] + ["unwritable"] * (TASKS // 2)
        random.Random(self._seed).shuffle(answers)
        # Without repeats or reorderings, which a new model can hardly tell apart.
        prompts = itertools.combinations_with_replacement(WORDS, 4)
        for words, answer in zip(prompts, answers, strict=False):
            if split == "train" or answer in WORDS:
                yield {"prompt": " ".join(words), "answer": answer}

    async def play(self, task: rlx.Task, chat: rlx.Chat) -> float:
        return float((await chat.complete(task.messages)).text.strip() == task.answer)


def write_model(folder: Path, seed: int) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<eos>", *WORDS]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<eos>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(words), bos_token_id=None, eos_token_id=0, **sizes)
    torch.manual_seed(seed)
    transformers.utils.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def tokens_to_target(model: Path, folder: Path, seed: int, overrides: Sequence[str]) -> int | None:
    """Return the tokens that training had sampled when validation first reached the target, or None if it never did."""
    command = [
        *(sys.executable, "-m", "rlx", f"model.name={model}", f"run.dir={folder}", f"run.seed={seed}"),
        *("env._target_=curriculum.Lookup", f"env.seed={seed}", "data.train=generated", "data.validation=generated"),
        *("algorithm.prompts_per_step=8", "algorithm.group_size=16", "generation.max_new_tokens=1", "optim.lr=3e-4"),
        *(f"run.steps={MOST_STEPS}", "run.validate_every=4", "checkpoint.every=0", "cluster.gpus_per_node=0"),
        *("validation.temperature=1", "validation.samples_per_prompt=32", f"run.stop_at={TARGET}", *overrides),
    ]
    run = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(run.stderr)
    metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return sum(row.get("tokens/generated", 0) for row in metrics) if metrics[-1]["val/reward"] >= TARGET else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model")
            with ProcessPoolExecutor(1) as child:  # so that torch does not stay in memory twice
                child.submit(write_model, model, seed).result()
            without, with_it = (
                tokens_to_target(model, Path(scratch, on), seed, [f"algorithm.curriculum={on}", *options.overrides])
                for on in ("false", "true")
            )
        saving = f"{1 - with_it / without:.0%} fewer" if without and with_it else f"not reached in {MOST_STEPS} steps"
        print(f"seed {seed}: {without} tokens without the curriculum, {with_it} with it: {saving}", flush=True)


if __name__ == "__main__":
    main()
