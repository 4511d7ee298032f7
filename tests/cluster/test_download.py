"""A model on the hub is fetched once, by the driver. A folder stands in for the hub."""

import fnmatch
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import yaml

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import download
from tests.support.hub import COMMIT
from tests.support.models import load_plain


@pytest.mark.system
def test_ranks_and_engines_load_the_drivers_copy_and_the_run_records_the_id(rlx, small, tiny, cache):
    shutil.copytree(tiny(), cache)
    more = ["algorithm.kl_coef=0.1", "generation.replicas=2", "model.lora.rank=2", "run.steps=1"]
    rlx(*small, "model.name=org/tiny", *more)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["name"] == "org/tiny"
    assert json.loads(Path("run/run.json").read_text())["identity"]["model.name"] == "org/tiny"
    assert (
        json.loads(Path("run/model/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "org/tiny"
    )


@pytest.mark.parametrize("form", ["safetensors", "shards", "bin", "none"])
def test_the_weights_are_fetched_in_one_format_with_all_of_the_tokenizer(tiny, cache, monkeypatch, form):
    hub, model = Path("hub"), load_plain(tiny())
    model.save_pretrained(hub, max_shard_size="30KB" if form == "shards" else "1GB")
    torch.save(model.state_dict(), hub / "pytorch_model.bin")
    for name in {"bin": ["model.safetensors"], "none": ["model.safetensors", "pytorch_model.bin"]}.get(form, []):
        (hub / name).unlink()
    for name in ("merges.txt", "tokenizer.model", "chat_template.jinja", "consolidated.safetensors", "code.py"):
        (hub / name).touch()

    def hf_hub_download(name, file, revision):
        return f"{snapshot_download(name, [file], COMMIT)}/{file}"

    def snapshot_download(name, allow_patterns, revision):
        assert revision == COMMIT
        cache.mkdir(parents=True, exist_ok=True)
        for path in hub.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    if form == "none":
        with pytest.raises(UserError, match=r"model\.safetensors or pytorch_model\.bin"):
            download.fetch(ModelConfig("org/tiny"))
        return
    folder = download.fetch(ModelConfig("org/tiny")).name
    torch.testing.assert_close(load_plain(folder).state_dict(), model.state_dict())
    left = {path.name for path in hub.iterdir()} - {path.name for path in cache.iterdir()}
    assert left - {"pytorch_model.bin"} == {"consolidated.safetensors"}
    assert ("pytorch_model.bin" in left) == (form != "bin")


def test_a_node_that_does_not_see_the_drivers_cache_fetches_the_same_commit_for_itself(tiny, cache, caplog):
    shutil.copytree(tiny(), cache.with_name(earlier := "b" * 40))
    drivers = ModelConfig(f"/no/such/cache/models--org--tiny/snapshots/{earlier}")
    assert download.build_with_model(lambda model: model.name, drivers) == str(cache.with_name(earlier))
    assert "HF_HOME" in caplog.text


def test_a_cached_model_starts_although_the_hub_refuses_and_an_index_is_left_over(tiny, cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError("401 Client Error")

    shutil.copytree(tiny(), cache)
    (cache / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "gone.safetensors"}}))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    assert download.fetch(ModelConfig("org/tiny")).name == str(cache)
