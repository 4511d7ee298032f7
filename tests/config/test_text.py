"""Text in a config is read as it was meant, or refused with the cause. So is a config past a limit."""

import pytest
import yaml

from rlx.config.limits import check_interpolations
from rlx.config.overrides import as_hydra_takes, parse
from rlx.config.recipes import recipe_values
from rlx.config.schema import Config, flatten, to_dict
from rlx.config.yaml_files import read_yaml
from rlx.errors import UserError
from tests.support.configs import checked, write

PROMPT = "data:\n  system_prompt: "


def read(text):
    return flatten(read_yaml(write("mine.yaml", text)))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("cluster: {account: 0755}", "0755"),
        ("cluster: {sbatch: {begin: 16:00}}", "16:00"),
        ("cluster: {sbatch: {exclusive: yes}}", True),
        ("cluster: {services: {judge: {variables: {VERSION: 3.10}}}}", "3.10"),
        ("run: {name: 1e3}", "1e3"),
        ("run: {name: 2026-01-02}", "2026-01-02"),
        ("rewards: {judge: {model: 4.10}}", "4.10"),
        ("data: {sources: {a: {answer_key: on}}}", "on"),
        ("generation: {stop: [no, 0x1F, =]}", ["no", "0x1F", "="]),
        ("optim: {lr: 3e-6}", 3e-6),
        ("model: {chat_template_kwargs: {enable_thinking: no}}", False),
        ("model: {chat_template_kwargs: {hour: 12:30}}", "12:30"),
        (PROMPT + r'"a\tb\nnext\r\ntext\ttext\ne.g. \\boxed{}"', "a\tb\nnext\r\ntext\ttext\ne.g. \\boxed{}"),
        (PROMPT + r'"Roman:\ni) one\nnu\nto"', "Roman:\ni) one\nnu\nto"),
        (PROMPT + r"'\boxed{a}\neq b, or print(`a\nB`)'", r"\boxed{a}\neq b, or print(`a\nB`)"),
        (PROMPT + "Be brief.  # a comment", "Be brief."),
        (PROMPT + "Be brief # a comment", "Be brief"),
        (PROMPT + "'Use ####' #1 comment", "Use ####"),
        (PROMPT + "Say \u201cyes\u201d", "Say \u201cyes\u201d"),
        (PROMPT + "It costs $5", "It costs $5"),
        (PROMPT + "# none yet", None),
        ("data:\r  system_prompt: Hi # a note\r# {prompt}", "Hi"),
        (r"generation: {stop: ['\newline']}", [r"\newline"]),
        ("run: {name: café}".encode("utf-16"), "café"),
        ("---\nrun: {name: a}\n---\n", "a"),
    ],
)
def test_text_is_read_as_it_was_meant(text, value):
    assert list(read(text).values()) == [value]


def test_keys_keep_their_spelling_and_may_be_merged():
    text = "env: {base: &base {on: 1, 7: 2, x: 3}, more: {<<: *base, x: 4}}"
    assert read_yaml(write("mine.yaml", text))["env"]["more"] == {"on": 1, 7: 2, "x": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PROMPT + r'"Use \begin{align}"', r'line 2: .*\\begin became a backspace and "egin"'),
        (PROMPT + r'"\vec{a}"', "a vertical tab"),
        (PROMPT + r'"\alpha"', "a bell"),
        (PROMPT + r'"the angle \theta"', "a tab"),
        (PROMPT + r'"$\tan x$"', "a tab"),
        (PROMPT + r'"\nabla f"', "a line break"),
        (PROMPT + r'"\rho"', "a carriage return"),
        (r'env: {pattern: "\b[0-9]"}', "a backspace"),
        (PROMPT + r'"\sqrt{2}"', "a backslash begins an escape"),
        (r"generation: {stop: ['\n\n']}", "only in double quotes"),
        (r"data: {prompt_template: '{prompt}\nanswer:'}", "only in double quotes"),
        (PROMPT + "Put the result after #### and stop", "cut off at #"),
        (PROMPT + "Count the # signs", "cut off at #"),
        (PROMPT + "### Instruction", "cut off at #"),
        ("run:\n  name: trial #2", "cut off at #"),
        ("data:\n  prompt_template: {prompt}", "reads this as a mapping"),
        ("data:\n  prompt_template: {prompt} Think.", "straight single quotes"),
        ("generation: {stop: [User:]}", "reads this as a mapping"),
        ("generation: {stop: END}", "takes a list"),
        (PROMPT + "[INST]", "reads this as a list"),
        (PROMPT + "!important be brief", "as a tag"),
        (PROMPT + "\u2018Be brief.\u2019", "curly quotes"),
        (PROMPT + "None", "Write null"),
        (PROMPT + r"Write ${\frac{1}{2}}$", r"write \\\${"),
        ("optim:\n  lr: 1\nrun: {}\noptim:\n  eps: 1", "line 4: optim is set on line 1 too"),
        ("optim:\n\xa0\xa0lr: 1", "no-break space"),
        ("optim:\n  lr:\xa01", "no-break space"),
        ("optim:\n  lr:\xa01\n  eps: 1", "Line 2 has a no-break space"),
        ("```yaml\nrun: {}\n```", "fence of Markdown"),
        ("run: {}\n---\noptim: {}", "second YAML document"),
        ("run: {name: café}".encode("cp1252"), "Save it as UTF-8"),
        ("run: {steps: " + "9" * 5000 + "}", "cannot be read as int"),
    ],
    ids=lambda value: value[-30:],
)
def test_mangled_text_is_refused_with_its_cause(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_a_stored_config_is_taken_as_it_is():
    config = Config()
    config.data.system_prompt, config.generation = "\boxed{} \times", {"stop": ["\\n", "None", "1e3"]}
    stored = to_dict(config)
    assert read_yaml(write("mine.yaml", yaml.safe_dump(stored))) == stored


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("run.name=1.10", "1.10"),
        ("+cluster.account=1e3", "1e3"),
        ("generation.stop=[true, 2.50,end]", ["true", "2.50", "end"]),
        ('generation.stop=["\n"]', ["\n"]),
        (r'data.system_prompt="\boxed{} \times"', r"\boxed{} \times"),
        ("data.system_prompt=null", None),
        ("cluster.sbatch.exclusive=false", False),
        ("optim.lr=1e-3", 0.001),
    ],
)
def test_an_argument_is_read_as_it_was_meant(argument, value):
    assert parse([as_hydra_takes(argument)])[0].value() == value


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (r"generation.stop=[\n]", "a backslash and the letter n"),
        (r'generation.stop=["END","\t"]', "a backslash and the letter t"),
        (r'data.prompt_template="Solve:\n{prompt}"', "a backslash and the letter n"),
        ('data.system_prompt="Use \frac"', "a form feed"),
        ("data.system_prompt=\u201cHello\u201d", "curly quotes"),
        ("data.system_prompt=None", "Write null"),
        ("env.x=" + "[" * 500 + "]" * 500, "32 levels"),
        ("a." * 500 + "b=1", "32 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mangled_argument_is_refused(argument, message):
    with pytest.raises(UserError, match=message):
        parse([as_hydra_takes(argument)])


def test_a_site_profile_is_read_in_the_same_way(rlx):
    write("sites/default.yaml", "qos: 007\nsetup: ['echo ${HOME%/}']")
    cluster = checked("+recipe=quickstart", "cluster=slurm").cluster
    assert (cluster.site, cluster.qos, cluster.setup) == (None, "007", ["echo ${HOME%/}"])
    write("sites/default.yaml", "qos: low\nqos: high")
    assert "cluster.qos is set on line 1 too" in rlx("+recipe=quickstart", "cluster=slurm", status=2)


def test_a_file_is_found_under_either_ending_in_any_case():
    write("sites/default.yml", "qos: low")
    write("conf/algorithm/mine.YML", "clip_high: 0.3")
    config = checked("+recipe=quickstart", "cluster=slurm", "algorithm=mine")
    assert (config.cluster.qos, config.algorithm.clip_high) == ("low", 0.3)
    write("recipes/mine.YAML", "run: {steps: 3}")
    assert recipe_values(["mine"]) == {"run": {"steps": 3}}


def test_a_preset_of_the_users_is_read_in_the_same_way(rlx):
    write("mine/cluster/ours.yaml", "defaults: [local, _self_]\ntime: 2:00:00")
    assert checked("+recipe=quickstart", "cluster=ours", "--config-dir", "mine").cluster.seconds == 7200
    write("mine/prompt/box.yaml", '# @package _global_\ndata: {system_prompt: "\\fbox"}')
    assert "data.system_prompt is in double" in rlx("+recipe=quickstart", "+prompt=box", "--config-dir=mine", status=2)


def test_a_dollar_and_braces_are_never_eaten_in_silence(rlx):
    write("recipes/mine.yaml", "defaults: [quickstart]\n" + PROMPT + "Let ${x}$ be")
    assert "write \\${" in rlx("+recipe=mine", status=2)
    with pytest.raises(UserError, match="whole section"):
        check_interpolations({"model": {"name": "m"}, "prompt": "You are ${model}."}, "The config")


def doubling(first, link):
    return f"a0: {first}\n" + "".join(f"a{n + 1}: {link.format(new=n + 1, old=n)}\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 2000 + "]" * 2000, "32 levels"),
        ("a: &a [*a]", "32 levels"),
        ("a: " + "${" * 2000 + "}" * 2000, "32 levels"),
        (doubling("&a0 [1]", "&a{new} [*a{old}, *a{old}]"), "10,000 values"),
        (doubling("&a0 {x: 1}", "&a{new} {{<<: [*a{old}, *a{old}]}}"), "10,000 values"),
        (f"a: &a {'x' * 5000}\nb: [{'*a, ' * 300}]", "1,000,000 characters"),
        ("#" * 1_000_001, "1,000,000 bytes"),
    ],
    ids=["deep", "circle", "deep interpolation", "aliases", "merges", "long alias", "large"],
)
def test_a_file_past_a_limit_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize("link", ["${{a{old}}}${{.a{old}}}", "['${{a{old}}}', '${{..a{old}}}']"])
def test_interpolations_count_as_what_they_stand_for(link):
    with pytest.raises(UserError, match="10,000 values"):
        check_interpolations(yaml.safe_load(doubling("x", link)), "The config")


def test_a_recipe_builds_on_a_limited_number_of_others():
    write("recipes/r0.yaml", "")
    for number in range(30):
        write(f"recipes/r{number + 1}.yaml", f"defaults: [r{number}, r{number}]")
    with pytest.raises(UserError, match="more than 64 others"):
        recipe_values(["r30"])
