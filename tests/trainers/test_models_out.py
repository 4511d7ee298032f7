"""What comes out of a run stands in for the model that went in."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from rlx.export import main
from rlx.policy import model_folder
from tests.support.masked import save_masked
from tests.support.models import TEMPLATE, load_plain, make_tokenizer, save_model
from tests.support.runs import metrics, write_jsonl
from tests.support.sources import SOURCES, assert_holds, config_of, rewrite, tensors_of

pytestmark = pytest.mark.system  # nearly all of these are whole runs

QUICK = ("qwen3_5", "gpt2-no_prefix", "deepseek_v3-fp8-draft_layer", "gpt_oss-mxfp4")


def sft(*more):
    write_jsonl("rows.jsonl", [{"prompt": "say 7", "completion": "seven"}])
    sizes = ["algorithm.prompts_per_step=1", "run.steps=1", "cluster.gpus_per_node=0"]
    return ["algorithm=sft", "model.name=source", "data.train=rows.jsonl", "run.dir=run", "optim.lr=0", *sizes, *more]


def export(*arguments):
    with mock.patch("sys.argv", ["export", "run", *arguments]):
        main()


def files_of(folder):
    paths = (path for path in Path(folder).iterdir() if path.suffix not in (".safetensors", ".bin"))
    return {path.name: path.read_bytes() for path in paths if path.name != "config.json" and "index" not in path.name}


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.matrix) for n in SOURCES])
def test_a_run_that_learns_nothing_gives_back_what_came_in(rlx, name):
    expected = SOURCES[name]("source")
    rlx(*sft())
    export("--to", "exported")
    before = config_of("source")
    for folder in ("run/model", "exported"):
        assert_holds(folder, expected)
        assert files_of(folder) == files_of("source")
        after = config_of(folder)
        assert before.keys() - after.keys() <= {"quantization_config"}
        assert "quantization_config" not in after
        assert (after["architectures"], after["model_type"]) == (before["architectures"], before["model_type"])
    model, report = getattr(transformers, before["architectures"][0]).from_pretrained(
        "run/model", output_loading_info=True
    )
    assert (model.dtype, report["missing_keys"]) == (torch.float32, set())


@pytest.mark.matrix
def test_a_masked_model_keeps_its_old_names_and_its_pooler(rlx):
    tensors = tensors_of(save_masked("source")) | {"bert.pooler.dense.bias": torch.rand(32)}
    expected = rewrite("source", {name.replace("Norm.weight", "Norm.gamma"): own for name, own in tensors.items()})
    rlx(*sft("model.masked=true", "generation.max_new_tokens=8"))
    assert_holds("run/model", expected)


@pytest.mark.parametrize("name", ["gpt_oss-mxfp4", pytest.param("qwen3_5-fp8", marks=pytest.mark.matrix)])
def test_dequantised_weights_learn_and_reach_the_engine(rlx, small, name):
    expected = SOURCES[name]("source")
    rlx(*small, "model.name=source", "run.steps=2", "algorithm.max_staleness=1", "optim.lr=1e-5")
    found = tensors_of("run/model")
    for key in (key for key in expected if key.endswith(("_proj", "mlp.up_proj.weight"))):
        assert 0 < (found[key] - expected[key].float()).abs().max() < 1e-4  # bfloat16 could not hold such steps
    assert max(row["train/logprob_error"] for row in metrics("run") if row["step"]) < 1e-3


@pytest.mark.parametrize("name", [pytest.param("gemma3", marks=pytest.mark.matrix), "qwen3_5"])
def test_towers_are_not_trained_and_large_models_are_sharded(rlx, monkeypatch, name):
    monkeypatch.setattr(model_folder, "_FILE_BYTES", 30_000)
    expected = SOURCES[name]("source")
    rlx(*sft("optim.lr=1e-2", "optim.weight_decay=0.1"))
    found = tensors_of("run/model")
    for key in expected:
        is_tower = any(word in key for word in ("visual", "vision", "projector"))
        assert torch.equal(found[key], expected[key]) == is_tower, key
    index = json.loads(Path("run/model/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    _, report = transformers.AutoModelForImageTextToText.from_pretrained("run/model", output_loading_info=True)
    assert not any(report.values())


def test_save_dtype(rlx):
    expected = SOURCES["llama-pickled"]("source")
    rlx(*sft("model.save_dtype=source"))
    torch.testing.assert_close(tensors_of("run/model"), expected, rtol=0, atol=0)
    assert load_plain("run/model").dtype == torch.float16
    export("--to", "half", "--dtype", "bfloat16")
    assert_holds("half", expected, torch.bfloat16)
    assert load_plain("half").dtype == torch.bfloat16


@pytest.mark.matrix
def test_bfloat16_spares_the_bias_of_a_router(rlx):
    expected = SOURCES["glm4_moe-draft_layer"]("source")
    rlx(*sft("model.save_dtype=bfloat16"))
    rounded = {name: own if "correction_bias" in name else own.bfloat16() for name, own in expected.items()}
    torch.testing.assert_close(tensors_of("run/model"), rounded, rtol=0, atol=0)


def test_overrides_are_saved_and_other_files_are_not(rlx):
    save_model("source", "qwen3")
    for name in ("train.py", ".env", "training_args.bin", "trainer_state.json", "chat_template.json"):
        Path("source", name).write_text("{}")
    Path("template.jinja").write_text(template := TEMPLATE.replace("a:", "a: "))
    rlx(*sft("+model.config_overrides.max_position_embeddings=99", "model.chat_template=template.jinja"))
    assert load_plain("run/model").config.max_position_embeddings == 99
    assert transformers.AutoTokenizer.from_pretrained("run/model").chat_template == template
    assert {*files_of("run/model")} == {
        *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    }


REMOTE_CODE = {
    "configuration_own.py": "import transformers\nclass OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n",
    "scaling.py": "FACTOR = 2.0\n",
    "modeling_own.py": """import transformers
from .configuration_own import OwnConfig
from .scaling import FACTOR
class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig
    factor = FACTOR
""",
}


@pytest.mark.matrix
def test_remote_code_comes_along(rlx):
    expected = SOURCES["llama-fp8-per_tensor"]("source")
    for name, text in REMOTE_CODE.items():
        Path("source", name).write_text(text)
    classes = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    rewrite("source", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    rlx(*sft("model.trust_remote_code=true"))
    shutil.rmtree("source")
    assert_holds("run/model", expected)
    assert transformers.AutoModelForCausalLM.from_pretrained("run/model", trust_remote_code=True).factor == 2


@pytest.mark.parametrize(
    ("family", "in_config", "in_tokenizer"),
    [
        ("qwen2", None, "<eos>"),  # which ends each conversation
        ("gpt2", None, None),
        pytest.param("qwen2", None, "<pad>", marks=pytest.mark.matrix),
        pytest.param("qwen2", 2, "<pad>", marks=pytest.mark.matrix),
        pytest.param("qwen3_5", None, "<pad>", marks=pytest.mark.matrix),
    ],
)
def test_a_reward_model_scores_a_padded_batch_as_it_was_trained(rlx, family, in_config, in_tokenizer):
    if family == "qwen3_5":
        SOURCES[family]("source")
        rewrite("source", text_config=config_of("source")["text_config"] | {"pad_token_id": in_config})
    else:
        save_model("source", family, pad_token_id=in_config)
    tokenizer = make_tokenizer()
    tokenizer.pad_token, tokenizer.init_kwargs["padding_side"] = in_tokenizer, "left"
    tokenizer.save_pretrained("source")
    arguments = sft("algorithm=rm", "optim.lr=1e-3", "data.validation=rows.jsonl")
    write_jsonl("rows.jsonl", [{"prompt": "say 7", "chosen": "7", "rejected": "i will not say that"}])
    rlx(*arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        "run/model", output_loading_info=True
    )
    assert not any(report.values())
    texts = [f"<bos>u:say 7<eos>a:{answer}<eos>" for answer in ("7", "i will not say that")]
    scores = model(**tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")).logits[:, 0]
    loss = -torch.nn.functional.logsigmoid(scores[0] - scores[1]).item()
    assert loss == pytest.approx(metrics("run")[-1]["val/loss"], abs=1e-5)
    assert loss < 0.69
