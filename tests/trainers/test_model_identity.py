"""A run knows its models by their content or their commit, and not by their names."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from rlx.artifacts import checksums
from tests.support.hub import publish
from tests.support.models import load_plain, make_tokenizer, save_model
from tests.support.runs import assert_same_run, weights
from tests.support.stages import stage
from tests.trainers.test_upgrade import restore

pytestmark = pytest.mark.system  # nearly all of these are whole runs

OLD, NEW = "1" * 40, "2" * 40


def nudge(folder, name="model.safetensors"):
    """Changes one weight, and keeps the file's size and time."""
    path = Path(folder, name)
    status, tensors = path.stat(), load_file(path)
    next(iter(tensors.values())).view(-1)[0] += 1
    save_file(tensors, "nudged", {"format": "pt"})
    path.write_bytes(Path("nudged").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_lora_run_is_neither_resumed_nor_exported_on_a_base_that_was_trained_further(rlx, tiny, export):
    first, second = [*stage("sft", tiny), "run.dir=sft"], [*stage("dpo", tiny), "model.lora.rank=2"]
    rlx(*first, "run.steps=1")
    shutil.copytree("sft/model", "copy")
    rlx(*second, "model.name=sft/model", "run.dir=unbroken")
    rlx(*second, "model.name=sft/model", "run.steps=2")
    halfway = weights("run")
    rlx(*first)
    for more in ([], ["dry_run=true"]):
        output = rlx(*second, "model.name=sft/model", *more, status=2)
        assert "sft/model is not the model that the run began with: it has changed in model.safetensors" in output
    assert "belongs to another model" in export("run", "--to", "new")[1]
    assert "belongs to another model" in rlx(*first, "model.name=run/checkpoints/step_2", "run.dir=next", status=2)
    assert "belongs to another model" in rlx(*first, "model.name=run/model/adapter", "run.dir=next", status=2)
    torch.testing.assert_close(export("run", "--base", "copy", "--to", "new"), halfway)
    assert export("run", "--accept-changes", "--to", "other").keys() == halfway.keys()
    rlx(*second, "model.name=copy")
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_checkpoint_keeps_its_own_base_when_the_run_takes_another(rlx, tiny, export):
    arguments = [*stage("sft", tiny), "model.lora.rank=2", "checkpoint.keep_top_k=null"]
    rlx(*arguments, "run.steps=1")
    first = {name: tensor.clone() for name, tensor in weights("run").items()}
    rlx(*arguments, f"model.name={save_model('other', seed=1)}", "run.accept_changes=true")
    torch.testing.assert_close(export("run/checkpoints/step_1", "--to", "early"), first)
    torch.testing.assert_close(export("run", "--to", "late"), weights("run"))


def test_only_the_files_of_the_model_count_and_an_unchanged_one_is_not_read_again(rlx, small, tiny, monkeypatch):
    shutil.copytree(tiny(), "base")
    arguments = [*small, "model.name=base"]
    rlx(*arguments, "run.steps=1")
    for name in ("README.md", "notes.txt", "eval_results.json", "convert.py"):
        Path("base", name).write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr("rlx.artifacts.model_records._known", {})  # as in a new process
        patch.setattr(checksums, "of_file", lambda path: pytest.fail(f"{path} was read again"))
        assert "from step 1" in rlx(*arguments, "dry_run=true")
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer.json"):
        shutil.copytree("base", "edited")
        with Path("edited", name).open("a") as file:
            file.write(" ")
        assert f"has changed in {name}" in rlx(*arguments, "model.name=edited", status=2)
        shutil.rmtree("edited")
    nudge("base")
    assert "has changed in model.safetensors" in rlx(*arguments, status=2)


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        ("algorithm.teacher", ["algorithm=distill"]),
        ("algorithm.critic", ["algorithm=ppo"]),
        ("rewards.taste.model", []),
    ],
)
def test_teachers_critics_and_reward_models_count_too(rlx, small, tiny, key, settings):
    shutil.copytree(tiny(), "other")
    if key.startswith("rewards"):
        transformers.AutoModelForSequenceClassification.from_pretrained("other", num_labels=1).save_pretrained("other")
    rlx(*small, *settings, f"{key}=other", "run.steps=1")
    Path("other").rename("moved")
    assert "from step 1" in rlx(*small, *settings, f"{key}=moved", "dry_run=true")
    nudge("moved")
    assert f"{key}: other -> moved, which is not the model" in rlx(*small, *settings, f"{key}=moved", status=2)


@pytest.mark.parametrize("name", ["trained/model", "trained/checkpoints/step_4"])
def test_an_evaluation_is_not_repeated_on_another_model_of_the_same_name(rlx, small, tiny, name):
    training = [*stage("sft", tiny), "run.dir=trained"]
    evaluation = [
        *(word for word in small if not word.startswith(("algorithm", "optim", "run.steps"))),
        "algorithm=eval",
    ]
    rlx(*training)
    rlx(*evaluation, f"model.name={name}")
    assert "evaluation has finished" in rlx(*evaluation, f"model.name={name}")
    shutil.rmtree("trained")
    rlx(*training, "optim.lr=0.1")
    output = rlx(*evaluation, f"model.name={name}", status=2)
    assert "is not the model that the run began with" in output
    assert "accept_changes" not in output


def test_a_run_stays_at_its_commit_when_the_branch_moves(rlx, small, tiny, cache, export):
    publish(tiny(), "org/tiny", OLD, "main", "v1")
    arguments = [*small, "model.lora.rank=2", "algorithm.kl_coef=0.1"]
    rlx(*arguments, "run.dir=unbroken")
    rlx(*arguments, "model.name=org/tiny", "run.steps=1")
    publish(save_model("newer", seed=1), "org/tiny", NEW, "main")
    rlx(*arguments, "model.name=org/tiny", "run.steps=2")
    assert "model.revision: None -> main" in rlx(*arguments, "model.name=org/tiny", "model.revision=main", status=2)
    rlx(*arguments, "model.name=org/tiny", f"model.revision='{OLD}'")
    assert_same_run("run", "unbroken")
    assert json.loads(Path("run/run.json").read_text())["identity"]["models"]["model.name"]["commit"] == OLD
    torch.testing.assert_close(export("run", "--to", "new"), weights("run"))
    publish(tiny(), "org/copy", "3" * 40, "main")
    torch.testing.assert_close(export("run", "--base", "org/copy", "--to", "copied"), weights("run"))
    assert "from step 3" in rlx(*arguments, "run.steps=4", "dry_run=true")  # a folder with the commit's files


def test_a_revision_starts_a_run(rlx, tiny, cache):
    publish(tiny(), "org/tiny", OLD, "v1")
    publish(save_model("newer", seed=1), "org/tiny", NEW, "main")
    arguments = [*stage("sft", tiny), "optim.lr=0", "run.steps=1"]
    assert "org/tiny at v1" in rlx(*arguments, "model.name=org/tiny", "model.revision=v1")
    torch.testing.assert_close(weights("run"), load_file(f"{tiny()}/model.safetensors"))
    assert "at revision v2" in rlx(*arguments, "model.name=org/tiny", "model.revision=v2", "run.dir=b", status=2)
    assert "is a folder" in rlx(*arguments, "model.revision=v1", "run.dir=b", status=2)


def test_a_run_of_the_first_release_knows_its_model_from_its_next_start_on(rlx):
    arguments = restore("lora")
    rlx(*arguments)
    nudge("base_model")
    assert "is not the model that the run began with" in rlx(*arguments, "run.steps=5", status=2)


@pytest.mark.parametrize("on_hub", [False, True])
def test_an_adapter_of_peft_starts_a_run_which_outlives_it(rlx, tiny, cache, on_hub):
    publish(tiny(), "org/tiny", OLD, "v1")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_plain(tiny()), settings, revision="v1" if on_hub else None)
    adapted.peft_config["default"].base_model_name_or_path = "org/tiny" if on_hub else tiny()
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    publish("adapter", "org/adapter", NEW, "main")
    arguments = [*stage("sft", tiny), f"model.name={'org/adapter' if on_hub else 'adapter'}", "optim.lr=0"]
    rlx(*arguments, "run.steps=1")
    tokens = torch.tensor([make_tokenizer().encode("what is 2 + 2")])
    torch.testing.assert_close(load_plain("run/model")(tokens).logits, adapted(tokens).logits)
    assert "rlx.export adapter" in rlx(*stage("distill", tiny), "algorithm.teacher=adapter", "run.dir=b", status=2)
    if not on_hub:
        nudge("adapter", "adapter_model.safetensors")
        assert "has changed in adapter_model.safetensors" in rlx(*arguments, status=2)
    shutil.rmtree("adapter")
    assert "from step 1" in rlx(*arguments, "run.steps=2")
    nudge("run/start_model")
    assert "start_model is not the model" in rlx(*arguments, status=2)


def test_an_export_has_the_settings_of_its_own_time(rlx, tiny, export, monkeypatch):
    Path("chat.jinja").write_text(template := "{% for message in messages %}{{ message.content }}!{% endfor %}")
    make_tokenizer().save_pretrained("words")
    monkeypatch.setenv("MODEL", tiny())
    arguments = [*stage("sft", tiny), "model.name=${oc.env:MODEL}", "model.lora.rank=2", "model.tokenizer=words"]
    arguments += ["model.chat_template=chat.jinja", "+model.config_overrides.rms_norm_eps=0.1"]
    rlx(*arguments, "run.steps=1")
    first = {name: tensor.clone() for name, tensor in weights("run").items()}
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    torch.testing.assert_close(export("run/model/adapter", "--to", "merged"), first)
    rlx(*arguments, "run.steps=2", "model.lora.alpha=64", "run.accept_changes=true")
    monkeypatch.delenv("MODEL")
    Path("chat.jinja").unlink()
    Path("words").rename("moved")
    assert "--tokenizer" in export("run/checkpoints/step_1", "--to", "early")[1]
    torch.testing.assert_close(export("run/checkpoints/step_1", "--tokenizer", "moved", "--to", "early"), first)
    for folder in ("merged", "early"):
        assert Path(folder, "chat_template.jinja").read_text() == template
        assert load_plain(folder).config.rms_norm_eps == 0.1


def test_adapters_on_weights_that_were_drawn_at_random_are_not_exported(rlx, tiny, export):
    path = Path(save_model("base"), "model.safetensors")
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if "0.mlp.up" not in name}, path)
    rlx(*stage("sft", tiny), "model.name=base", "model.allow_missing_weights=true", "model.lora.rank=2", "run.steps=1")
    assert "drew at random" in export("run", "--to", "new")[1]


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_brings_the_tokens_that_it_added(tiny, export, tied):
    base = load_plain(tiny(tie_word_embeddings=tied))
    base.resize_token_embeddings(size := base.config.vocab_size + 3, mean_resizing=False)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    export("adapter", "--to", "merged")
    tokens = torch.tensor([[5, size - 1, size - 2, 6]])
    torch.testing.assert_close(load_plain("merged")(tokens).logits, adapted(tokens).logits)
