"""This module renders a tokenizer's chat template, with the run's `chat_template_kwargs` and the run's date."""

import inspect
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from rlx.chat.template_date import with_date
from rlx.errors import UserError, first_line
from rlx.records import Message, Tool

Variables = Mapping[str, Any] | None


class ChatTemplate:
    """This is a tokenizer's chat template, which renders messages just as it is given them.

    Where the tokenizer has none, it joins their contents with blank lines.
    """

    def __init__(self, tokenizer: Any, chat_template_kwargs: Mapping[str, Any], today: datetime) -> None:
        if chat_template_kwargs and not tokenizer.chat_template:
            raise UserError("model.chat_template_kwargs is set, but there is no template. Set model.chat_template.")
        self.exists = bool(tokenizer.chat_template)
        self.source = str(tokenizer.chat_template or "")
        self._tokenizer = tokenizer
        self._chat_template_kwargs = chat_template_kwargs
        self._today = today
        self._reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters)

    def render(
        self,
        messages: list[Message],
        tools: Sequence[Tool] = (),
        variables: Variables = None,
        *,
        add_generation_prompt: bool,
    ) -> str:
        """Return the text of the messages. `variables` are added to the run's `chat_template_kwargs`."""
        from jinja2 import TemplateError

        if not self.exists:
            return "\n\n".join(message["content"] for message in messages)
        variables = {name: value for name, value in (variables or {}).items() if name not in self._reserved}
        options = {
            "tools": list(tools) or None,
            **self._chat_template_kwargs,
            **variables,
            "add_generation_prompt": add_generation_prompt,
        }
        template = self._tokenizer.get_chat_template(options.get("chat_template"), options["tools"])
        options["chat_template"] = with_date(template, self._today)
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, AttributeError, ValueError, LookupError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UserError(
                f"The chat template failed on messages with the roles {roles}: {first_line(error)}\n"
                "Change the prompts, data.system_prompt or model.chat_template."
            ) from None
