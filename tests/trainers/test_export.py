import shutil
from pathlib import Path

import peft
import pytest
import torch

from tests.support.models import load_plain
from tests.support.runs import weights
from tests.support.stages import stage


@pytest.mark.parametrize(
    ("name", "family", "rank"), [("sft", "llama", 0), ("sft", "mixtral", 0), ("sft", "llama", 2), ("rm", "llama", 0)]
)
def test_a_checkpoint_and_the_mean_of_two(rlx, tiny, export, name, family, rank):
    rlx(*stage(name, tiny, family), f"model.lora.rank={rank}", "checkpoint.every=2", "checkpoint.keep_top_k=null")
    early, late = export("run/checkpoints/step_2", "--to", "early"), export("run", "--to", "late")
    torch.testing.assert_close(late, weights("run"))
    assert max((early[key] - late[key]).abs().max() for key in late) > 1e-4
    mean = export("run/checkpoints/step_2", "run/checkpoints/step_4", "--to", "mean")
    torch.testing.assert_close(mean, {key: (early[key] + late[key]) / 2 for key in late})
    assert Path("mean/tokenizer.json").exists()


def test_adapters_alone_and_mistakes(rlx, tiny, export):
    rlx(*stage("sft", tiny), "model.lora.rank=2")
    export("run", "--adapter", "--to", "adapter")
    merged = peft.PeftModel.from_pretrained(load_plain(tiny()), "adapter").merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), load_plain("run/model").state_dict())
    assert {tensor.dtype for tensor in export("run", "--dtype", "bfloat16", "--to", "half").values()} == {
        torch.bfloat16
    }
    for arguments, message in {
        "run --to half": "is not empty",
        "nowhere --to new": "is no checkpoint",
        "run run --adapter --to new": "takes one checkpoint",
        "run --base ./gone --to new": "does not exist",
        f"run --base {tiny('qwen3')} --to new": "belongs to another model",
    }.items():
        status, output = export(*arguments.split())
        assert (status, message in output) == (2, True), output
    assert not Path("new").exists()


def test_a_run_from_a_checkpoint_resumes_after_that_is_pruned(rlx, tiny):
    rlx(*stage("sft", tiny), "run.dir=first")
    arguments = [*stage("dpo", tiny), "model.name=first/checkpoints/step_4"]
    rlx(*arguments, "run.steps=1")
    shutil.rmtree("first/checkpoints")
    assert "from step 1" in rlx(*arguments, "run.steps=2")
    assert "does not exist" in rlx(*arguments, "run.dir=other", status=2)
