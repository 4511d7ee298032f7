"""One workload through TRL's GRPOTrainer. It writes each step's tokens and time as rlx's metrics.jsonl does."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, LR, WORKLOADS, reward


class Meter(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self._tokens, self._last = 0, time.monotonic()

    def rewards(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._tokens += sum(map(len, completion_ids))
        return [reward(completion[0]["content"], {}) for completion in completions]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        now = time.monotonic()
        self.steps.append({"tokens/generated": self._tokens, "time/step": now - self._last})
        self._tokens, self._last = 0, now


def main(name: str, model: str, data: str, steps: str, output: str) -> None:
    workload, meter, on_gpu = WORKLOADS[name], Meter(), torch.cuda.is_available()
    prompts = [json.loads(line)["prompt"] for line in Path(data).read_text().splitlines()]
    config = GRPOConfig(
        output_dir=output,
        max_steps=int(steps),
        num_generations=GROUP_SIZE,
        max_completion_length=workload.new_tokens,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts_per_step * GROUP_SIZE // workload.trl_micro_batch,
        learning_rate=LR,
        lr_scheduler_type="constant",
        beta=0.0,
        temperature=1.0,
        shuffle_dataset=False,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in prompts])
    GRPOTrainer(model, meter.rewards, config, train_dataset=dataset, callbacks=[meter]).train()
    Path(output, "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in meter.steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
