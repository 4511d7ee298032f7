"""Messages to text, text to token ids, and sampled ids to text."""

import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import pretrained
from rlx.models.spelling import speller
from rlx.models.template_date import with_date
from rlx.records import Ints, Message, Tool

_PROBE = "rlx_probe"
_CHARACTERS_PER_TOKEN = 6  # more than in most text
_PIECE, _TOKENS_PER_CUT = 2**15, 64  # characters that are counted at a time, and the most tokens that a cut adds
_QUESTION = {"role": "user", "content": "?"}


class Codec:
    def __init__(self, model: ModelConfig, today: datetime | None = None) -> None:
        """Templates that print the date print `today`, so that a resumed run has the same prompts."""
        config = pretrained.load_config(model)
        self.tokenizer = pretrained.load_tokenizer(model)
        self.eos_token_ids = pretrained.eos_token_ids(model, config, self.tokenizer)
        self.max_seq_len = pretrained.context_length(model, config)
        self.has_experts = pretrained.has_experts(config)
        self.pad_token_id: int | None = getattr(config.get_text_config(), "pad_token_id", None)
        self.vocabulary_size: int = config.get_text_config().vocab_size
        self._spell = speller(self.tokenizer, self.vocabulary_size)
        self._today, self._variables = today or datetime.now(), model.chat_template_kwargs
        if model.chat_template_kwargs and not self.tokenizer.chat_template:
            raise UserError("model.chat_template_kwargs is set, but there is no template. Set model.chat_template.")
        self._reserved = set(inspect.signature(self.tokenizer.apply_chat_template).parameters)
        self._encode_cached = functools.lru_cache(maxsize=256)(self._encode_prompt)  # a group shares its prompt
        self._last_rendered = "", ""  # and ask for it one after another

        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "?", "parameters": parameters}}
        self.knows_tools = _PROBE in self._try([_QUESTION], [tool])
        self.knows_system = _PROBE in self._try([{"role": "system", "content": _PROBE}, _QUESTION])
        self._closing = self._try([_QUESTION, {"role": "assistant", "content": _PROBE}]).partition(_PROBE)[2]
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special_token = re.compile("|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)")
        self._end_marks = self._special_token.findall(self._closing)[:1]
        self.part_separator = self._find_part_separator()

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        for_answer: bool = True,
    ) -> str:
        """With `for_answer`, the text ends where the assistant's next turn begins."""
        from jinja2 import TemplateError

        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        variables = {name: value for name, value in (variables or {}).items() if name not in self._reserved}
        options = {"tools": list(tools) or None, **self._variables, **variables, "add_generation_prompt": for_answer}
        key, last = repr((messages, options)), self._last_rendered
        if key == last[0]:
            return last[1]
        template = self.tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
        options["chat_template"] = with_date(template, self._today)
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"The chat template failed on messages with the roles {roles}: {first_line(error)}\n"
                "Change the prompts, data.system_prompt or model.chat_template."
            ) from None
        self._last_rendered = key, text
        return text

    def _try(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        """Empty if the template refuses, which is how it says that it lacks a feature."""
        try:
            return self.render(messages, tools, for_answer=False)
        except UserError:
            return ""

    def _find_part_separator(self) -> str:
        """As under vLLM, a template that reads a message's text parts joins them itself, and others get line breaks."""
        if not self.tokenizer.chat_template:
            return "\n"
        parts = [{"type": "text", "text": _PROBE}] * 2
        try:
            pieces = self._try([{"role": "user", "content": parts}]).split(_PROBE)
        except AttributeError:  # it calls a method of strings
            return "\n"
        return pieces[1] if len(pieces) == 3 and not pieces[1].strip() else "\n"

    def without_closing(self, text: str, after: int) -> str:
        """A conversation that ends with an answer, which starts at `after`, less what the template ends that with."""
        if text.endswith(self._closing):
            return text.removesuffix(self._closing)
        marks = (text.rfind(self.tokenizer.decode(id), after) for id in self.eos_token_ids)  # calls may end otherwise
        return text[: max((mark for mark in marks if mark >= 0), default=None)]

    def until_end_mark(self, text: str, after: int) -> str:
        """Up to the first end-of-sequence mark from `after` on; empty if there is none."""
        marks = (text.find(self.tokenizer.decode(id), after) for id in self.eos_token_ids)
        return text[: min((mark for mark in marks if mark >= 0), default=0)]

    def encode(self, text: str) -> Ints:
        return self._encode_prompt(text) if self._may_be_far_too_long(text) else self._encode_cached(text)

    def _encode_prompt(self, text: str) -> Ints:
        # A template writes its own BOS; the tokenizer would add a second.
        if not len(token_ids := self._encode(text, add_special_tokens=not self.tokenizer.chat_template)):
            raise UserError("A prompt became no tokens. Check model.tokenizer and model.chat_template.")
        return token_ids

    def encode_answer(self, text: str) -> Ints:
        """A written answer as the model would sample it, with the token that ends its turn."""
        closing = self._encode(self._closing, add_special_tokens=False)
        ends = [id for id in (*closing, self.tokenizer.eos_token_id, *sorted(self.eos_token_ids)) if id is not None]
        if (end := next((id for id in ends if id in self.eos_token_ids), None)) is None:
            raise UserError("The model has no token to end an answer. Set model.config_overrides.eos_token_id.")
        return np.append(self._encode(text, add_special_tokens=False), np.int32(end))

    def encode_after(self, sampled: Ints, text: str) -> Ints:
        """The text that follows an answer. If the model ended its turn itself, the template's end mark is dropped."""
        token_ids = self._encode(text, add_special_tokens=False)
        if len(sampled) and sampled[-1] in self.eos_token_ids:
            for index, token_id in enumerate(token_ids):
                if token_id in self.eos_token_ids:
                    return token_ids[index + 1 :]
                if self.tokenizer.decode(token_id).strip():
                    break
        return token_ids

    def _may_be_far_too_long(self, text: str) -> bool:
        return len(text) > max(_CHARACTERS_PER_TOKEN * self.max_seq_len, _PIECE)

    def _within_reach(self, text: str) -> str:
        """Of a text far beyond the context, a start that seems to exceed it too, since encoding all would take long."""
        tokens = 0
        for start in range(0, len(text), _PIECE) if self._may_be_far_too_long(text) else ():
            piece = self.tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False, verbose=False)
            tokens += len(piece) - _TOKENS_PER_CUT
            if tokens > self.max_seq_len:
                return text[: start + _PIECE]
        return text

    def _encode(self, text: str, add_special_tokens: bool) -> Ints:
        text = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair, which tokenizers refuse
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        token_ids = np.array(encode(start := self._within_reach(text)), np.int32)
        if len(start) < len(text) and len(token_ids) <= self.max_seq_len:  # one token may swallow whole pieces
            token_ids = np.array(encode(text), np.int32)
        if token_ids.max(initial=0) >= self.vocabulary_size:
            raise UserError(
                f"The prompt {text!r:.80} has tokens outside the model's {self.vocabulary_size}. "
                "Check that model.tokenizer and model.chat_template belong to this model."
            )
        return token_ids

    def decode(self, token_ids: Ints, stop: Sequence[str] = ()) -> str:
        """The text of an answer: without the tokens that end it, and up to the end of any stop string."""
        text = self._spell(token_ids[:-1] if len(token_ids) and token_ids[-1] in self.eos_token_ids else token_ids)
        text = text[: min((text.index(string) + len(string) for string in stop if string in text), default=None)]
        for mark in self._end_marks:  # a base model writes its template's mark, and only then ends
            if text.rstrip().endswith(mark):
                return text.rstrip().removesuffix(mark)
        return text

    def without_special_tokens(self, text: str) -> str:
        return self._special_token.sub("", text)
