"""Messages to token ids, and sampled ids to text."""

import functools
import json
from collections.abc import Sequence
from datetime import datetime

import numpy as np

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import pretrained
from rlx.records import Ints, Message


class Codec:
    def __init__(self, model: ModelConfig, today: datetime | None = None) -> None:
        """Templates that print the date print `today`, so that a resumed run has the same prompts."""
        config = pretrained.load_config(model)
        self.tokenizer = pretrained.load_tokenizer(model)
        self.eos_token_ids = pretrained.eos_token_ids(model, config, self.tokenizer)
        self.max_seq_len = pretrained.context_length(model, config)
        self._vocabulary: int = config.get_text_config().vocab_size
        self._template_kwargs = model.chat_template_kwargs
        if self._template_kwargs and not self.tokenizer.chat_template:
            raise UserError("model.chat_template_kwargs is set, but there is no template. Set model.chat_template.")
        self._today = today or datetime.now()
        self._encode_once = functools.lru_cache(maxsize=1024)(self._encode)  # the samples of a group share a prompt

    def encode(self, messages: list[Message]) -> Ints:
        """The prompt for the assistant's next turn."""
        return self._encode_once(json.dumps(messages))

    def _encode(self, messages_json: str) -> Ints:
        from jinja2 import TemplateError

        messages, templated = json.loads(messages_json), bool(self.tokenizer.chat_template)
        try:
            text = self._render(messages) if templated else "\n\n".join(message["content"] for message in messages)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"The chat template failed on messages with the roles {roles}: {first_line(error)}\n"
                "Change the prompts, data.system_prompt or model.chat_template."
            ) from None
        # A template writes its own BOS; the tokenizer would add a second.
        token_ids = np.array(self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False), np.int32)
        if not len(token_ids) or token_ids.max() >= self._vocabulary:
            raise UserError(
                f"The prompt {text!r:.80} became no tokens, or tokens outside the model's {self._vocabulary}. "
                "Check that model.tokenizer and model.chat_template belong to this model."
            )
        return token_ids

    def _render(self, messages: list[Message]) -> str:
        options = {"add_generation_prompt": True, "strftime_now": self._today.strftime, **self._template_kwargs}
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def decode(self, token_ids: Ints, stop: Sequence[str] = ()) -> str:
        """The text of an answer: without its end-of-sequence token, and up to the end of any stop string."""
        ids = token_ids.tolist()
        if ids and ids[-1] in self.eos_token_ids:
            ids.pop()
        text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text[: min((text.index(string) + len(string) for string in stop if string in text), default=None)]
