"""Tokenizers of two kinds for any chat template, and a conversation to write through it."""

import asyncio
import functools
import re

import numpy as np
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from rlx.chat.format import ChatFormat
from rlx.config.sections import ModelConfig
from rlx.records import Completion, Sampling
from rlx.rollout.chat import Chat
from rlx.rollout.conversation import Conversation
from rlx.rollout.watchdog import Watchdog

_PARAMETERS = {
    "who": {"type": "string", "description": "A name."},
    "floor": {"type": "integer", "description": "Where to look."},
    "quiet": {"type": "boolean", "description": "Whether to knock."},
    "wings": {"type": "array", "items": {"type": "string"}, "description": "Which wings."},
}
ROOM = {
    "type": "function",
    "function": {
        "name": "find_room",
        "description": "A person's room.",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["who"]},
    },
}
ARGUMENTS = [{"who": "Zoë, from (HR)", "floor": 3, "quiet": True, "wings": ["east", "west"]}, {"who": "007"}]
CALLS = [
    {"id": f"call0000{n}", "type": "function", "function": {"name": "find_room", "arguments": arguments}}
    for n, arguments in enumerate(ARGUMENTS)
]
QUESTION = {"role": "user", "content": "Where are they?"}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "I will look them up.", "tool_calls": CALLS}
RESULTS = [
    {"role": "tool", "tool_call_id": call["id"], "name": "find_room", "content": f"room 1{n}"}
    for n, call in enumerate(CALLS)
]
ANSWERING = {"role": "assistant", "content": "In 10 and 11.", "reasoning_content": "Both were found."}
CONVERSATION = [QUESTION, CALLING, *RESULTS, ANSWERING]

_MARK = r"<[|\uff5c][\w▁\"]+[|\uff5c]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"


@functools.cache
def _trained(kind):
    """A small vocabulary with merges, so that it matters where a text is cut before it is encoded."""
    corpus = [repr(CONVERSATION), repr(ROOM), "\n\n", "assistant", "<think>", "</think>", " Assistant: In"] * 3
    if kind == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core.train_from_iterator(corpus, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
        return core.to_str()
    core = Tokenizer(models.BPE(byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    core.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=byte_tokens, show_progress=False))
    return re.sub(r'"added_tokens":\[.*?\]', '"added_tokens":[]', core.to_str(), count=1)


def family_format(folder, template, kind="bytes", ends=(), **variables):
    """Its files declare `</s>` and `ends`. As for a base model, the other end tokens must come from the template."""
    core = Tokenizer.from_str(_trained(kind))
    marks = sorted({*re.findall(_MARK, template), *ends, "<s>", "</s>"})
    core.add_special_tokens([AddedToken(mark, normalized=False) for mark in marks])
    names = {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)
    tokenizer.save_pretrained(folder)
    end_ids = tokenizer.convert_tokens_to_ids(["</s>", *ends])
    config = {"vocab_size": len(tokenizer), "eos_token_id": end_ids, "max_position_embeddings": 2**17}
    transformers.LlamaConfig(**config).save_pretrained(folder)
    return ChatFormat(ModelConfig(str(folder), chat_template_kwargs=variables))


class Reciter:
    """In place of an engine, it gives these token ids in turn."""

    def __init__(self, answers):
        self._answers, self.prompts = iter(answers), []

    async def generate(self, request):
        self.prompts.append(request.prompt_ids.tolist())
        token_ids = np.array(next(self._answers), np.int32)
        stops = [id in request.sampling.stop_token_ids for id in token_ids]
        assert not any(stops[:-1])
        zeros = np.zeros(len(token_ids), np.float32)
        return Completion(token_ids, zeros, 0 * token_ids, "stop" if stops[-1] else "length")


def played(chat_format, answers, play):
    """Runs `play(complete)` against a Reciter. Returns its result, the episode's trajectory and each prompt's ids."""
    engine, sampling = Reciter(answers), Sampling(4000, stop_token_ids=chat_format.endings.token_ids)
    settings = {"seed": 0, "max_turns": 1000, "watchdog": Watchdog(60)}
    conversation = Conversation(engine.generate, chat_format, sampling, **settings)
    result = asyncio.run(play(Chat(conversation, None, None).complete))
    return result, conversation.episode(), engine.prompts


def marked(chat_format, sequence):
    """The sequence's text, with its trained parts in «»."""
    text, position, decode = "", 0, chat_format.tokenizer.decode
    for turn in sequence.answers():
        before, answer = sequence.token_ids[: turn.start], sequence.token_ids[turn]
        context = decode(before[position:], preceding_tokens=before[:position] if position else None)
        text, position = f"{text}{context}«{decode(answer, preceding_tokens=before)}»", turn.stop
    return text
