"""Tiny masked models, and their scores computed one plain pass for each token."""

import textwrap
from pathlib import Path

import torch
import transformers

from tests.support.models import VOCABULARY, make_tokenizer

MASK = len(VOCABULARY)

# In LLaDA's manner: its own classes, reached through AutoModel, with neither position_ids nor 4D masks.
_OWN_CODE = """
    import torch
    import transformers

    class OwnConfig(transformers.PretrainedConfig):
        model_type = "own"

    class OwnModel(transformers.PreTrainedModel):
        config_class = OwnConfig
        _no_split_modules = ["TransformerEncoderLayer"]

        def __init__(self, config):
            super().__init__(config)
            self.words, self.places = torch.nn.Embedding(config.vocab_size, 32), torch.nn.Embedding(99, 32)
            self.block = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True, activation=torch.tanh)
            self.out = torch.nn.Linear(32, config.vocab_size)
            self.post_init()

        def forward(self, input_ids):
            hidden = self.block(self.words(input_ids) + self.places.weight[: input_ids.shape[1]])
            return transformers.modeling_outputs.MaskedLMOutput(logits=self.out(hidden))
"""


def save_masked(folder, family="bert"):
    sizes = {"vocab_size": MASK + 1, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": 99, "initializer_range": 0.2, "pad_token_id": 0}
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<mask>"]} if family == "own" else {"mask_token": "<mask>"})
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    if family == "own":
        Path(folder, "own.py").write_text(textwrap.dedent(_OWN_CODE))
        classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
        config = transformers.PretrainedConfig(**sizes, mask_token_id=MASK, auto_map=classes)
        Path(folder, "config.json").write_text(
            config.to_json_string().replace('"model_type": ""', '"model_type": "own"')
        )
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        transformers.AutoModel.from_config(config, trust_remote_code=True).save_pretrained(folder)
    else:
        ids = dict.fromkeys(["eos_token_id", "sep_token_id"], 2) | dict.fromkeys(["bos_token_id", "cls_token_id"], 1)
        config = transformers.AutoConfig.for_model(family, **sizes, **ids)
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return str(folder)


def load_masked(folder):
    remote = Path(folder, "own.py").exists()
    auto = transformers.AutoModel if remote else transformers.AutoModelForMaskedLM
    return auto.from_pretrained(folder, trust_remote_code=remote).eval()


def plain_logprob(model, prompt, canvas, place, token, temperature, block=None):
    """With `block`, a block sees the prompt, the earlier blocks and itself."""
    ids, inputs = torch.tensor([*prompt, *canvas]), {}
    if block:
        blocks = torch.tensor([-1] * len(prompt) + [index // block for index in range(len(canvas))])
        inputs["attention_mask"] = torch.where(blocks[:, None] >= blocks, 0.0, -1e9)[None, None]
    logits = model(input_ids=ids[None], **inputs).logits[0, len(prompt) + place, :MASK]
    return (logits / temperature).log_softmax(0)[token]
