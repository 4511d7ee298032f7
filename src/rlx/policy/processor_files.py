"""The files that go with a model's weights: those of its tokenizer and processor, its sampling defaults, its code."""

import json
import shutil
from pathlib import Path

from rlx.chat.format import ChatFormat
from rlx.chat.turns import TemplateInput
from rlx.config.sections import ModelConfig
from rlx.models import folders, pretrained


def write(model: ModelConfig, folder: Path) -> None:
    """Copies these files as they are, but for a tokenizer or a template that the run replaced."""
    source = Path(model.name)
    _copy(source, folder, *folders.PROCESSOR_FILES, *folders.LICENCE_FILES)
    if not model.tokenizer:
        _copy(source, folder, *folders.TOKENIZER_FILES)
    if model.tokenizer or model.chat_template:
        pretrained.load_tokenizer(model).save_pretrained(folder)
    else:
        _copy(source, folder, *folders.TEMPLATE_FILES)
    if code := folders.code_files(source):
        _copy(source, folder, *code)
        if not model.tokenizer:  # a tokenizer with its own code may name its files in any way
            _copy(source, folder, *pretrained.load_tokenizer(model).vocab_files_names.values())


def declare_end_tokens(model: ModelConfig, folder: Path) -> None:
    """Adds the tokens that the template ends turns with, so that other libraries stop where training did."""
    if not folders.matching(folder, *folders.TOKENIZER_FILES):
        return
    chat_format = ChatFormat(model)
    declared, token_ids = chat_format.tokenizer.eos_token_ids, chat_format.endings.token_ids
    if token_ids != declared:
        path = folder / "generation_config.json"
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        settings["eos_token_id"] = [*sorted(declared), *sorted(token_ids - declared)]
        path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def set_padding(model: ModelConfig, folder: Path) -> int:
    """Gives a reward model's tokenizer a pad token, and returns its id for the config.

    transformers reads a conversation at its last token that is not the config's pad token, as training did. So if the
    config had none, the new one must not be the token that conversations end with.
    """
    chat_format = ChatFormat(model)
    tokenizer = chat_format.tokenizer
    pretrained_tokenizer, pad_token_id = tokenizer.pretrained, tokenizer.pad_token_id
    if pad_token_id is None or not 0 <= pad_token_id < len(pretrained_tokenizer):
        conversation = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        last = tokenizer.encode(
            chat_format.turn_writer.render(TemplateInput(conversation), add_generation_prompt=False)
        )[-1]
        vocabulary, size = pretrained_tokenizer.get_vocab(), pretrained.load_config(model).get_text_config().vocab_size
        # The longest token is the last resort: text that holds it is the least likely to be split otherwise for it.
        longest = vocabulary[max(sorted(vocabulary), key=len)]
        candidates = [
            pretrained_tokenizer.pad_token_id,
            *pretrained_tokenizer.all_special_ids,
            *pretrained_tokenizer.added_tokens_decoder,
            longest,
        ]
        pad_token_id = next(id for id in candidates if id is not None and id != last and id < size)
    if (pretrained_tokenizer.pad_token_id, pretrained_tokenizer.padding_side) != (pad_token_id, "right"):
        pretrained_tokenizer.pad_token = pretrained_tokenizer.convert_ids_to_tokens(pad_token_id)
        pretrained_tokenizer.padding_side = "right"  # on the left, it shifts positions
        pretrained_tokenizer.init_kwargs["padding_side"] = "right"
        (folder / "special_tokens_map.json").unlink(missing_ok=True)  # the copy would bring the old pad token back
        pretrained_tokenizer.save_pretrained(folder)
    return pad_token_id


def _copy(source: Path, folder: Path, *patterns: str) -> None:
    for name in folders.matching(source, *patterns):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
