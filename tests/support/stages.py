"""Toy tasks for the algorithms beside GRPO, as the arguments of a run into ./run."""

from tests.support.runs import write_jsonl

STAGES = ["sft", "dpo", "rm", "ppo", "distill"]
HEADLINES = {"ppo": "val/reward", "distill": "val/teacher_kl"}


def rows(numbers):
    return [
        {"prompt": f"say {n}", "n": n, "completion": f"aa{n % 3}", "chosen": "ae" * (1 + n % 2), "rejected": f"x{n}z"}
        for n in numbers
    ]


def stage(name, tiny, family="llama"):
    write_jsonl("train.jsonl", rows(range(24)))
    write_jsonl("val.jsonl", rows(range(50, 56)))
    sampling = ["env=function", "env.reward=tests.support.rewards.vowels", "generation.max_new_tokens=6"]
    own = {
        "ppo": [*sampling, "algorithm.group_size=4", "algorithm.critic_lr=3e-3", "algorithm.critic_warmup_steps=1"],
        "distill": [*sampling, f"algorithm.teacher={tiny('qwen3', seed=1)}"],
    }
    return [
        *(f"algorithm={name}", f"model.name={tiny(family)}", "data.train=train.jsonl", "data.validation=val.jsonl"),
        *("algorithm.prompts_per_step=6", "optim.lr=3e-3", "run.steps=4", "run.dir=run", "cluster.gpus_per_node=0"),
        *own.get(name, ()),
    ]
