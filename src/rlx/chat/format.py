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
        tool_setup = round_trip.choose(self.tokenizer, template)
        self.turn_writer = tool_setup.writer
        self._tool_call_readers = tool_setup.readers
        self.endings = self.turn_writer.endings
        self.reasoning_marks = self.turn_writer.marks
        self.incremental_renderer = IncrementalRenderer(self.turn_writer)
        self.part_separator = probes.part_separator(template)
        # A base model has never written its template's end token, and LoRA cannot teach one: the output head is frozen.
        undeclared = [token for token, id in self.endings.tokens.items() if id not in self.tokenizer.eos_token_ids]
        self.unlearnable_ends = undeclared if model.lora.rank and self.tokenizer.pretrained.eos_token else []
        self.tool_problem = tool_setup.problem
        self.reasoning_problem = round_trip.reasoning_problem(self.turn_writer)

    def require_tools(self) -> None:
        """Raises UserError unless tool calls that the template renders can be parsed back unchanged."""
        if self.tool_problem:
            raise UserError(
                f"This run offers tools, but the chat template cannot be used with them. {self.tool_problem}\n"
                "Set model.chat_template to a template that writes tool calls in a format of docs/chat.md, or give "
                "the tokenizer a response_template that reads them."
            )

    def require_reasoning(self) -> None:
        """Raises UserError unless reasoning that the template renders can be parsed back unchanged."""
        if self.reasoning_problem:
            raise UserError(
                f"This run must tell reasoning from answers, and the chat template does not. {self.reasoning_problem}\n"
                "Set model.chat_template to a template that puts marks around reasoning."
            )

    def normalize_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with text as content, reasoning as `reasoning_content`, and calls' arguments parsed."""
        return [plain_message(message, self.part_separator) for message in messages]

    def for_graders(self, messages: Sequence[Message]) -> list[Message]:
        """Move the reasoning of normalized messages into their content, if the model writes it in `<think>`."""
        return list(map(with_inline_reasoning, messages) if self.reasoning_marks.opening == THINK.opening else messages)

    def has_ended(self, sampled: Ints) -> bool:
        return bool(len(sampled)) and sampled[-1] in self.endings.token_ids

    def text_of(self, sampled: Ints, stop: Sequence[str] = (), preceding_tokens: Ints | None = None) -> str:
        """Return the text of an answer: without what ends a turn, and up to the end of any stop string."""
        text = self._without_end_token(sampled, preceding_tokens)
        text = text[: min((text.index(string) + len(string) for string in stop if string in text), default=None)]
        # A model may write an end token's text in ordinary tokens, before the real one.
        for ending in (*self.endings.tokens, self.endings.before_end_token, self.endings.end_text):
            if ending and text.rstrip().endswith(ending):
                text = text.rstrip().removesuffix(ending).rstrip("\n")
        return text

    def _without_end_token(self, sampled: Ints, preceding_tokens: Ints | None = None) -> str:
        return self.tokenizer.decode(sampled[:-1] if self.has_ended(sampled) else sampled, preceding_tokens)

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedReply:
        """Return the parts of a turn's full text. Calls are read only if there are tools, from `plain_tool`."""
        return parse_reply(text, tools, self.reasoning_marks, self._tool_call_readers)

    def tokens_after(self, sampled: Ints, text: str) -> Ints:
        """Return the tokens of the text that follows an answer, less its end of turn if the model wrote its own."""
        endings = self.endings
        last = self.tokenizer.decode(sampled[-1:])
        match = endings.pattern.match(text)
        ending = match[0] if match else ""
        if ending in endings.tokens and self.has_ended(sampled):
            if ending == last or not {ending, last} & endings.next_turn_tokens:
                return self.tokenizer.encode_after(ending, text.removeprefix(ending))
        elif ending and ending == endings.end_text and self._without_end_token(sampled).rstrip().endswith(ending):
            text = text.removeprefix(ending)
        return self.tokenizer.encode_after(last, text)
