"""Writes the stored runs of a release: `python -m tests.stored_runs.make COMMIT`, from the repository's root.

That commit's own code runs each of RUNS and is stopped by a signal after step 2, which leaves NAME/stopped. It then
resumes a copy, whose metrics, rollouts and final weights go to NAME/continued. Never write a release's runs again.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.models import save_model
from tests.support.runs import ROOT, write_jsonl
from tests.support.stages import rows

_REWARD = "tests.stored_runs.reward"
_COMMON = ["model.name=base_model", "algorithm.prompts_per_step=2", "cluster.gpus_per_node=0", "run.dir=run"]
_TRAINING = ["optim.lr=3e-3", "optim.schedule=linear", "run.steps=4"]
_PLAYING = ["data.train=train.jsonl", "env=function", f"env.reward={_REWARD}.vowels", "generation.max_new_tokens=6"]
RUNS = {
    "grpo": [
        *(*_TRAINING, "algorithm.group_size=4", "algorithm.kl_coef=0.05", "generation.max_new_tokens=6"),
        f"+data.sources.words={{train:train.jsonl,weight:3,env:{{kind:function,reward:{_REWARD}.vowels}}}}",
        "+data.sources.puzzles={train:generated,env:{kind:sudoku,puzzles:10}}",
        f"+rewards.digits={{function:{_REWARD}.digits,weight:0.5}}",
    ],
    "async": [*_TRAINING, *_PLAYING, "algorithm=async_grpo", "algorithm.max_staleness=2", "algorithm.group_size=4"],
    "lora": [*_TRAINING, *_PLAYING, "algorithm=dr_grpo", "algorithm.group_size=4", "model.lora.rank=2"],
    "ppo": [*_TRAINING, *_PLAYING, "algorithm=ppo", "algorithm.group_size=4", "algorithm.critic_lr=3e-3"],
    "sft": [*_TRAINING, "algorithm=sft", "data.train=train.jsonl", "data.validation=val.jsonl"],
    "eval": [*_PLAYING, "algorithm=eval", "validation.temperature=1", "validation.samples_per_prompt=2"],
}

# The pause lets sampling run as far ahead as it may, so that the asynchronous run stops with a backlog.
_STOP_AFTER_STEP_2 = """
import asyncio, os, signal
from rlx.__main__ import main
from rlx.trainers.session import Session

conclude = Session.conclude

async def conclude_and_stop(session, validate):
    await conclude(session, validate)
    if session.step == 2:
        await asyncio.sleep(5)
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.sleep(0.1)

Session.conclude = conclude_and_stop
main()
"""


def main(commit):
    target = Path(__file__).parent / commit
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        release, work = Path(temporary, "release"), Path(temporary, "work")
        release.mkdir()
        subprocess.run(f"git archive {shlex.quote(commit)} | tar -x -C {release}", shell=True, check=True, cwd=ROOT)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
        save_model(work / "base_model", num_hidden_layers=1, **sizes)
        write_jsonl(work / "train.jsonl", rows(range(7)))
        write_jsonl(work / "val.jsonl", rows(range(50, 53)))
        shutil.copytree(work, target / "inputs")
        for name, arguments in RUNS.items():
            _store(release, work, [*_COMMON, *arguments], target / name)


def _store(release, work, arguments, target):
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(release / "src"), str(ROOT)]),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # the command says `python`
        "OMP_NUM_THREADS": "1",
    }
    run = work / "run"
    stopped = subprocess.run([sys.executable, "-c", _STOP_AFTER_STEP_2, *arguments], cwd=work, env=variables)
    assert stopped.returncode == 143
    # The lock names this machine, and the report is a megabyte of Bokeh's code.
    shutil.copytree(run, target / "stopped", ignore=shutil.ignore_patterns(".lock", "report.html"))
    subprocess.run([sys.executable, "-m", "rlx", *arguments], cwd=work, env=variables, check=True)
    shutil.copytree(run, target / "continued", ignore=_all_but_the_outcome)
    shutil.rmtree(run)
    (target / "arguments.json").write_text(json.dumps(arguments, indent=1) + "\n")


def _all_but_the_outcome(folder, names):
    outcome = {"metrics.jsonl", "ledger.jsonl", "results.json", "rollouts", "model", "model.safetensors"}
    return [] if Path(folder).name == "rollouts" else [name for name in names if name not in outcome]


if __name__ == "__main__":
    main(sys.argv[1])
