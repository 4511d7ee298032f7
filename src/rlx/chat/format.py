"""One model's way of writing, put together from its tokenizer and its chat template."""

from collections.abc import Sequence
from datetime import datetime

from rlx.chat import probes, round_trip
from rlx.chat.formats import THINK
from rlx.chat.incremental import IncrementalRenderer
from rlx.chat.messages import plain_message, with_inline_reasoning
from rlx.chat.parsing import ParsedReply, parse_reply
from rlx.chat.template import ChatTemplate
from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.records import Ints, Message, Tool


class ChatFormat:
    """A chat format is a model's tokenizer and chat template. It renders conversations and parses sampled replies."""

    def __init__(self, model: ModelConfig, today: datetime | None = None) -> None:
        """Templates that print the date print `today`, so that a resumed run has the same prompts."""
        self.tokenizer = ModelTokenizer(model)
        template = ChatTemplate(self.tokenizer.pretrained, model.chat_template_kwargs, today or datetime.now())
        choice = round_trip.choose(self.tokenizer, template)
        self.writer = choice.writer
        self._readers = choice.readers
        self.endings = self.writer.endings
        self.marks = self.writer.marks
        self.incremental_renderer = IncrementalRenderer(self.writer)
        self.part_separator = probes.part_separator(template)
        # A base model has never written its template's end token, and LoRA cannot teach one: the output head is frozen.
        undeclared = [token for token, id in self.endings.tokens.items() if id not in self.tokenizer.eos_token_ids]
        self.unlearnable_ends = undeclared if model.lora.rank and self.tokenizer.pretrained.eos_token else []
        self.tool_problem = choice.problem
        self.reasoning_problem = round_trip.reasoning_problem(self.writer)

    def require_tools(self) -> None:
        """Raises UserError unless calls make the round trip through the template."""
        if self.tool_problem:
            raise UserError(
                f"This run offers tools, but the chat template cannot be used with them. {self.tool_problem}\n"
                "Set model.chat_template to a template that writes tool calls in a format of docs/chat.md, or give "
                "the tokenizer a response_template that reads them."
            )

    def require_reasoning(self) -> None:
        """Raises UserError unless reasoning makes the round trip through the template."""
        if self.reasoning_problem:
            raise UserError(
                f"This run must tell reasoning from answers, and the chat template does not. {self.reasoning_problem}\n"
                "Set model.chat_template to a template that puts marks around reasoning."
            )

    def plain(self, messages: Sequence[Message]) -> list[Message]:
        return [plain_message(message, self.part_separator) for message in messages]

    def for_graders(self, messages: Sequence[Message]) -> list[Message]:
        """Plain messages in the form of `Reply.message`, whose content holds the reasoning if that is in `<think>`."""
        return list(map(with_inline_reasoning, messages) if self.marks.opening == THINK.opening else messages)

    def has_ended(self, sampled: Ints) -> bool:
        return bool(len(sampled)) and sampled[-1] in self.endings.token_ids

    def text_of(self, sampled: Ints, stop: Sequence[str] = (), after: Ints | None = None) -> str:
        """Return the text of an answer: without the marks that end it, and up to the end of any stop string."""
        text = self._without_end_token(sampled, after)
        text = text[: min((text.index(string) + len(string) for string in stop if string in text), default=None)]
        # A model may also spell an end token with several others, and only then end.
        for mark in (*self.endings.tokens, self.endings.before_end_token, self.endings.end_text):
            if mark and text.rstrip().endswith(mark):
                text = text.rstrip().removesuffix(mark).rstrip("\n")
        return text

    def _without_end_token(self, sampled: Ints, after: Ints | None = None) -> str:
        return self.tokenizer.decode(sampled[:-1] if self.has_ended(sampled) else sampled, after)

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedReply:
        """Return the parts of a turn's full text. Calls are read only if there are tools, which must be plain."""
        return parse_reply(text, tools, self.marks, self._readers)

    def tokens_after(self, sampled: Ints, text: str) -> Ints:
        """Return the tokens of the text that follows an answer, less the template's end mark if the model wrote its
        own.
        """
        endings = self.endings
        last = self.tokenizer.decode(sampled[-1:])
        match = endings.pattern.match(text)
        mark = match[0] if match else ""
        if mark in endings.tokens and self.has_ended(sampled):
            if mark == last or not {mark, last} & endings.next_turn_tokens:
                return self.tokenizer.encode_after(mark, text.removeprefix(mark))
        elif mark and mark == endings.end_text and self._without_end_token(sampled).rstrip().endswith(mark):
            text = text.removeprefix(mark)
        return self.tokenizer.encode_after(last, text)
