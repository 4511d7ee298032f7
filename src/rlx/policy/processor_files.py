"""The files that go with a model's weights: those of its tokenizer and processor, its sampling defaults, its code."""

import shutil
from pathlib import Path

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.models.codec import Codec
from rlx.models.stored import StoredModel

# These are lists of what to take, since a model's folder may also hold a trainer's state, logs and credentials.
_MODEL_FILES = ("generation_config.json", "*processor*.json", "audio_tokenizer_config.json", "LICEN[CS]E*", "NOTICE*")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "bpe.codes", "dict.txt", "emoji.json", "*.model", "*.spm", "*.tiktoken"),
)


def write(stored: StoredModel, folder: Path) -> None:
    """They are copied as they are, but for a tokenizer or a template that the run replaced."""
    model = stored.model
    if not (stored.folder / "config.json").exists():
        raise UserError(f"{stored.folder} has gone, and with it the files that go with the model. Restore it.")
    _copy(stored.folder, folder, *_MODEL_FILES)
    if not model.tokenizer:
        _copy(stored.folder, folder, *_TOKENIZER_FILES)
    if model.tokenizer or model.chat_template:
        pretrained.load_tokenizer(model).save_pretrained(folder)
    else:
        _copy(stored.folder, folder, *_TEMPLATE_FILES)
    if "auto_map" in stored.config or any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*_config.json")):
        _copy(stored.folder, folder, "*.py")
        if not model.tokenizer:  # a tokenizer with its own code may name its files in any way
            _copy(stored.folder, folder, *pretrained.load_tokenizer(model).vocab_files_names.values())


def set_padding(model: ModelConfig, folder: Path) -> int:
    """Gives a reward model's tokenizer a pad token, and returns its id for the config.

    transformers reads a conversation at its last token that is not the config's pad token, as training did. So if the
    config had none, the new one must not be the token that conversations end with.
    """
    codec = Codec(model)
    tokenizer, pad_token_id = codec.tokenizer, codec.pad_token_id
    if pad_token_id is None or not 0 <= pad_token_id < len(tokenizer):
        conversation = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        last = codec.encode(codec.render(conversation, for_answer=False))[-1]
        vocabulary, size = tokenizer.get_vocab(), pretrained.load_config(model).get_text_config().vocab_size
        # The longest token is the last resort: text that holds it is the least likely to be split otherwise for it.
        longest = vocabulary[max(sorted(vocabulary), key=len)]
        candidates = [tokenizer.pad_token_id, *tokenizer.all_special_ids, *tokenizer.added_tokens_decoder, longest]
        pad_token_id = next(id for id in candidates if id is not None and id != last and id < size)
    if (tokenizer.pad_token_id, tokenizer.padding_side) != (pad_token_id, "right"):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_token_id)
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"  # on the left, it shifts positions
        (folder / "special_tokens_map.json").unlink(missing_ok=True)  # the copy would bring the old pad token back
        tokenizer.save_pretrained(folder)
    return pad_token_id


def _copy(source: Path, folder: Path, *patterns: str) -> None:
    for path in sorted({path for pattern in patterns for path in source.glob(pattern) if path.is_file()}):
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
