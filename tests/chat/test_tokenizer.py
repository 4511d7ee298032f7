from datetime import datetime

import numpy as np
import pytest

from rlx.chat.format import ChatFormat
from rlx.chat.tokenizer import ModelTokenizer
from rlx.chat.turns import TemplateInput
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from tests.support.models import END, EOS, TEMPLATE, make_tokenizer

HELLO = [{"role": "user", "content": "hello"}]


def prompt_of(model, today=None):
    """The prompt for HELLO, through its tokens."""
    chat_format = ChatFormat(model, today)
    token_ids = chat_format.tokenizer.encode(chat_format.turn_writer.prompt(TemplateInput(HELLO)).text)
    return chat_format.tokenizer.pretrained.decode(token_ids)


@pytest.mark.parametrize(
    ("adds_bos", "template", "text"),
    [
        (True, TEMPLATE, "<bos>u:hello<eos>a:"),
        (False, TEMPLATE.replace("{{ bos_token }}", ""), "u:hello<eos>a:"),
        (True, None, "<bos>hello"),
        (False, None, "hello"),
    ],
)
def test_a_prompt_has_one_bos_if_the_model_uses_one(tiny, adds_bos, template, text):
    make_tokenizer(adds_bos, template).save_pretrained("tokenizer")
    assert prompt_of(ModelConfig(name=tiny(), tokenizer="tokenizer")) == text


def test_a_template_comes_from_a_file_or_from_text_and_gets_its_variables(tiny, tmp_path):
    template = "{{ greeting }} {{ messages[0].content }}"
    (tmp_path / "chat.jinja").write_text(template)
    for given in (template, "chat.jinja"):
        assert (
            prompt_of(ModelConfig(name=tiny(), chat_template=given, chat_template_kwargs={"greeting": "oh"}))
            == "oh hello"
        )


def test_a_template_prints_the_date_that_it_is_given(tiny):
    assert prompt_of(ModelConfig(name=tiny(), chat_template="{{ strftime_now('%Y') }}"), datetime(1999, 1, 1)) == "1999"


def test_every_eos_id_is_known_and_left_out_of_the_text(tiny):
    chat_format = ChatFormat(ModelConfig(name=tiny()))
    assert chat_format.endings.token_ids == {EOS, END}
    assert chat_format.text_of(np.array([4, 5, END])) == "ab"
    token_ids = np.array(chat_format.tokenizer.pretrained.convert_tokens_to_ids(["a", "he"]))
    assert chat_format.text_of(token_ids, stop=["zz", "ah"]) == "ah"


def test_config_overrides_reach_the_model(tiny):
    assert ModelTokenizer(ModelConfig(name=tiny(), config_overrides={"max_position_embeddings": 99})).max_seq_len == 99


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_seq_len": 513}, "beyond the model's 512 positions"),
        ({"config_overrides": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"chat_template": "{{ raise_exception('no users') }}"}, "no users"),
        ({"config_overrides": {"vocab_size": 5}}, "outside the model's 5"),
    ],
)
def test_mistakes_are_named(tiny, settings, message):
    with pytest.raises(UserError, match=message):
        prompt_of(ModelConfig(name=tiny(), **settings))


def test_any_bytes_are_decoded_as_the_tokenizer_decodes_them(chatty):
    tokenizer, rng = ModelTokenizer(ModelConfig(name=chatty)), np.random.default_rng(0)
    for token_ids in (np.append(rng.integers(258, size=30), 5).astype(np.int32) for _ in range(200)):
        assert tokenizer.decode(token_ids) == tokenizer.pretrained.decode(
            token_ids.tolist(), clean_up_tokenization_spaces=False
        )
    assert tokenizer.decode(np.array([], np.int32)) == ""


def test_a_repeated_rendering_follows_every_change_to_its_input(tiny):
    template = "{{ messages[0].content }} {{ mood }} {{ add_generation_prompt }}"
    render = ChatFormat(ModelConfig(name=tiny(), chat_template=template)).turn_writer.template.render
    messages = [{"role": "user", "content": "a"}]
    assert render(messages, add_generation_prompt=True) == render(messages, add_generation_prompt=True) == "a  True"
    messages[0]["content"] = "b"
    assert render(messages, add_generation_prompt=True) == "b  True"
    assert render(messages, variables={"mood": "calm"}, add_generation_prompt=True) == "b calm True"
    assert render(messages, variables={"mood": "calm"}, add_generation_prompt=False) == "b calm False"
