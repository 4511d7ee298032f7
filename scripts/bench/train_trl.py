"""One run of TRL's GRPOTrainer. It writes metrics.jsonl as rlx does, with the keys that the benchmark reads."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import GROUP_SIZE, reward

from rlx.envs.math_grading.grader import MathGrader


class Meter(TrainerCallback):
    """This callback measures each step, and supplies the reward.

    With `validation`, the answers are graded as maths, and the run ends once it has gained `gain` on those rows.
    """

    trainer: Any

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._grader = MathGrader() if settings.get("validation") else None
        self.rows: list[dict[str, float]] = []
        self._tokens, self._began, self._sampled = 0, 0.0, 0.0

    def rewards(
        self, completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float]:
        texts = [completion[0]["content"] for completion in completions]
        values = self._grade(texts, completion_ids, answer) if self._grader else [reward(text, {}) for text in texts]
        self._tokens, self._sampled = sum(map(len, completion_ids)), time.monotonic()
        return values

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._grader:
            self.rows.append({"step": 0, "val/reward": self._validate()})
        self._began = time.monotonic()

    def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
        times = {"time/step": time.monotonic() - self._began, "time/rollout": self._sampled - self._began}
        self.rows.append({"step": state.global_step, "tokens/generated": self._tokens, **times})
        if self._grader and state.global_step % self._settings["validate_every"] == 0:
            self.rows[-1]["val/reward"] = self._validate()
            control.should_training_stop |= (
                self.rows[-1]["val/reward"] - self.rows[0]["val/reward"] >= self._settings["gain"]
            )
        self._began = time.monotonic()

    def _grade(self, texts: list[str], token_ids: list[list[int]], answers: list[str]) -> list[float]:
        end = self.trainer.processing_class.eos_token_id
        return [
            float(self._grader.grade(text, [answer], cut_off=end not in ids).correct)
            for text, ids, answer in zip(texts, token_ids, answers, strict=True)
        ]

    def _validate(self) -> float:
        rows, model, tokenizer = read(self._settings["validation"]), self.trainer.model, self.trainer.processing_class
        options = {
            "add_generation_prompt": True,
            "padding": True,
            "return_tensors": "pt",
            "tokenizer_kwargs": {"padding_side": "left"},
        }
        inputs = tokenizer.apply_chat_template([row["prompt"] for row in rows], **options).to(model.device)
        output = model.generate(**inputs, max_new_tokens=self._settings["new_tokens"], do_sample=False)
        token_ids = output[:, inputs["input_ids"].shape[1] :].tolist()
        texts = tokenizer.batch_decode(token_ids, skip_special_tokens=True)
        return sum(self._grade(texts, token_ids, [row["answer"] for row in rows])) / len(rows)


def read(path: str) -> list[dict[str, Any]]:
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]


def main(settings: dict[str, Any]) -> None:
    meter = Meter(settings)
    on_gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in rlx, or it would plan anew for each sampled token
    config = GRPOConfig(
        output_dir=settings["output"],
        max_steps=settings["steps"],
        num_generations=GROUP_SIZE,
        max_completion_length=settings["new_tokens"],
        per_device_train_batch_size=settings["micro_batch"],
        gradient_accumulation_steps=settings["prompts_per_step"] * GROUP_SIZE // settings["micro_batch"],
        learning_rate=settings["lr"],
        lr_scheduler_type="constant",
        beta=0.0,
        temperature=1.0,
        seed=settings.get("seed", 0),
        shuffle_dataset="seed" in settings,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        save_strategy="no",
        report_to="none",
    )
    dataset = Dataset.from_list(read(settings["data"]))
    meter.trainer = GRPOTrainer(settings["model"], meter.rewards, config, train_dataset=dataset, callbacks=[meter])
    meter.trainer.train()
    Path(settings["output"], "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in meter.rows))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
