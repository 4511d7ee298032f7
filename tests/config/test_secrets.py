"""No secret is saved or shown, nothing else is changed, and a resume still compares what it must."""

import json
import logging
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from rlx import export, report, runner, status
from rlx.config.fingerprints import recorded
from rlx.config.identity import differences, identity
from rlx.config.schema import flatten, to_dict
from rlx.config.secrets import CONCEALED, concealed
from tests.support import planted
from tests.support.configs import checked, write
from tests.support.runs import call_main, read_jsonl

OWN_ENV = ["+recipe=quickstart", "env._target_=mine.Env"]


def stored(*arguments):
    return flatten(concealed(to_dict(checked(*arguments))))


def identity_of(*arguments, code=""):
    return json.loads(json.dumps(recorded(identity(checked(*OWN_ENV, *arguments), {"reward code": code}))))


def test_a_run_keeps_no_secret_and_its_readers_need_no_variable(rlx, small, tiny, monkeypatch, capsys):
    monkeypatch.setenv("STEPS", "2")
    monkeypatch.setenv("RANK_OF_LORA", "2")
    monkeypatch.setenv("BASE", str(tiny()))
    arguments = [*planted.plant(small, monkeypatch), "run.steps=${oc.env:STEPS}", "model.name=${oc.env:BASE}"]
    arguments += ["model.lora.rank=${oc.env:RANK_OF_LORA}", "algorithm=async_grpo"]
    output = rlx(*arguments)
    assert "refused: ${oc.env:OPAQUE}" in output
    assert planted.found_in(["run"], output) == []
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["optim"]["lr"], config["env"]["through"]) == ("${oc.env:LR}", "at ${oc.env:OPAQUE}")

    command = shlex.split(read_jsonl("run/launches.jsonl")[0]["command"])[3:]
    assert f"env.password holds {CONCEALED}" in rlx(*command, status=2)
    assert "has finished" in rlx(*command, *planted.ARGUMENTS[2:])
    monkeypatch.setenv("LR", "0.003")
    assert "optim.lr: 0.002 -> 0.003" in rlx(*arguments, status=2)

    def call(program, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *arguments])
        program.main()
        return "".join(capsys.readouterr())

    for name in ("STEPS", "RANK_OF_LORA", "LR", "BASE"):
        monkeypatch.delenv(name)
    assert call(status, "run").split()[-2:] == ["finished", "2/2"]
    call(report, "run")
    assert "step 2 of 2, finished" in Path("run/report.html").read_text()
    call(export, "run", "--to", "adapter", "--adapter")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["r"] == 2


@pytest.mark.system
def test_a_sweep_keeps_none_in_its_record_or_in_the_names_of_its_folders(rlx, small, monkeypatch):
    arguments = [*planted.plant(small, monkeypatch), "run.steps=1", "env.auth_token=planted-one,planted-two"]
    monkeypatch.delenv("EXPECTED_DIGEST")
    output = rlx("-m", *arguments)
    assert len(list(Path("run").glob("env.auth_token=*/model"))) == 2
    assert "run.steps=1" in Path("run/multirun.yaml").read_text()
    assert planted.found_in(["run"], output) == []
    assert "would save the secret in env.api_key" in rlx("-m", *arguments, "hydra/launcher=submitit_local", status=2)


def test_a_literal_is_concealed_if_it_is_a_credential():
    cases = [
        ("env.apiKey=abc", CONCEALED),
        ("env.db.password=1234", CONCEALED),
        ("env.slack_token=a1b2c3d4e5", CONCEALED),
        ("env.api_keys=[one,two]", [CONCEALED, CONCEALED]),
        ("env.credentials.user=alexandra", CONCEALED),
        ("env.key=0a1b2c3d4e5f6a7b8c9d", CONCEALED),
        ("env.headers.X-Api-Key=abc", CONCEALED),
        ("env.authorization='Basic YWJj'", f"Basic {CONCEALED}"),
        ("env.url=redis://:p@ss@host:1/0", f"redis://:{CONCEALED}@host:1/0"),
        ("env.url='https://host/?page=2&access_token=abcdefgh'", f"https://host/?page=2&access_token={CONCEALED}"),
        ("env.start='serve --api-key abcdefgh --port 1'", f"serve --api-key {CONCEALED} --port 1"),
        ("env.api_key=${oc.env:UNSET,abc}", "${oc.env:UNSET}"),
        ("env.mode=${oc.env:UNSET,fast}", "${oc.env:UNSET,fast}"),
        ("env.max_tokens=100000000", 100000000),
        ("env.prompt_key=the_question", "the_question"),
        ("env.mask_token=MASK_TOKEN_1", "MASK_TOKEN_1"),
        ("env.api_key_env=JUDGE_KEY", "JUDGE_KEY"),
        ("env.secret_word=elephant", "elephant"),
        ("env.credentials=google.json", "google.json"),
        ("env.api_key=null", None),
        ("env.url=http://host:8000/a@b", "http://host:8000/a@b"),
        ("env.image=docker://python:3.12@sha256:ab", "docker://python:3.12@sha256:ab"),
        ("env.url=https://alexandra@host/x", "https://alexandra@host/x"),
        ("env.num_secrets=3", 3),
        ("env.reveal_secret=never", "never"),
        ("env.target_token=FINAL_ANSWER", "FINAL_ANSWER"),
        ("env.split_key=gsm8k_train_hard_v1", "gsm8k_train_hard_v1"),
        ("env.label=sk-learn-baseline-20270101-lr3", "sk-learn-baseline-20270101-lr3"),
        ("env.api_key=EMPTY", "EMPTY"),
        ("env.token='17|dummyQ9abcdef123'", CONCEALED),
        ("env.auth=[me,dummy-pair5]", [CONCEALED, CONCEALED]),
        ("env.header='Authorization: Basic ZHVtbXk6eA=='", f"Authorization: Basic {CONCEALED}"),
        ("env.header='x-api-key: dummyHEADERvalue'", f"x-api-key: {CONCEALED}"),
        ("env.dsn='user=me password=dummy#x^y port=1'", f"user=me password={CONCEALED} port=1"),
        ("env.url=https://dummy0a1b2c3d4e5f@host/x", f"https://{CONCEALED}@host/x"),
        ("env.url=pg://me:dummy/slash@db/x", f"pg://me:{CONCEALED}@db/x"),
    ]
    saved = {argument.replace("env.", f"env.case{number}.", 1): value for number, (argument, value) in enumerate(cases)}
    config = stored(*OWN_ENV, *saved)
    assert {argument: config[argument.partition("=")[0]] for argument in saved} == saved


def test_whatever_depends_on_a_variable_is_stored_unresolved(monkeypatch):
    monkeypatch.setenv("HOSTS", "[a,b]")
    monkeypatch.setenv("PLACE", "somewhere")
    keys = {
        "env.hosts": "'${oc.decode:${oc.env:HOSTS}}'",
        "env.items": "[x,${oc.env:PLACE}]",
        "env.copy": "${env.items}",
        "env.mixed": "${run.seed}-${oc.env:PLACE}",
        "env.seed": "${run.seed}",
    }
    config = stored(*OWN_ENV, "run.seed=7", *(f"{key}={value}" for key, value in keys.items()))
    items = ["x", "${oc.env:PLACE}"]
    assert [config[key] for key in keys] == ["${oc.decode:${oc.env:HOSTS}}", items, items, "7-${oc.env:PLACE}", 7]


@pytest.mark.parametrize("value", ["quickstart", "bfloat16", "response", "baseline"])
def test_a_variable_that_is_only_named_like_a_secret_changes_nothing(monkeypatch, value):
    monkeypatch.setenv("CACHE_KEY", value)
    judge = ["rewards.judge.url=http://judge.invalid", "rewards.judge.model=m"]
    config = checked("+recipe=quickstart", "run.dir=runs/baseline-2", "model.dtype=bfloat16", *judge)
    assert value in str(config)
    assert concealed(config) == config
    assert concealed(plan := "quickstart in runs/baseline-2 (dtype bfloat16)") == plan


def test_the_value_of_a_variable_garbles_no_other_text(monkeypatch):
    values = {"HOME": str(Path.cwd()), "LR": "0.000001", "STAGE": "training"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    text = "Keep training in a range of 0.000001."
    config = stored(*OWN_ENV, *(f"env.{name}=${{oc.env:{name}}}" for name in values), f"data.system_prompt={text}")
    assert config["data.system_prompt"] == text
    assert concealed(message := f"{text} See {Path.cwd()}/run.") == message
    monkeypatch.setenv("EARLIER", "first_attempt")
    write("runs/first_attempt/notes", "")
    checked(*OWN_ENV, "env.start=runs/${oc.env:EARLIER}")
    assert concealed(command := "python -m rlx.export runs/first_attempt") == command


@pytest.mark.parametrize(
    ("argument", "variable", "first", "second", "is_refused"),
    [
        ("env.level=${oc.env:V}", "V", "easy", "hard", True),
        ("env.levels=[a,${oc.env:V}]", "V", "easy", "hard", True),
        ("env.table='${oc.decode:${oc.env:V}}'", "V", "{a: easy}", "{a: hard}", True),
        ("data.answer_key=${oc.env:ANSWER_KEY}", "ANSWER_KEY", "solution", "final_answer", True),
        ("env.db=${oc.env:V}", "V", "pg://me:pw@first/db", "pg://me:pw@second/db", True),
        ("env.db=${oc.env:V}", "V", "pg://me:first@host/db", "pg://me:second@host/db", False),
        ("env.api_key=${oc.env:V}", "V", "first", "second", False),
        ("env.judge=${oc.env:MY_API_KEY_2}", "MY_API_KEY_2", "first-value", "second-value", False),
        ("env.api_key=VALUE", "V", "first", "second", False),
        ("env.secret=VALUE", "V", "424242", "434343", True),
        ("env.password=VALUE", "V", "apple", "cherry", True),
        ("env.password=VALUE", "V", "dummy-one", "dummy-two", False),
        ("env.secrets=[VALUE,plum]", "V", "apple", "cherry", True),
        ("env.cache_key=VALUE", "V", "0a1b2c3d4e5f6a7b8c9d", "1a1b2c3d4e5f6a7b8c9d", True),
        ("env.split=VALUE", "SPLIT_KEY", "train_hard_v1", "train_easy_v2", True),
        ("env.judge=VALUE", "JUDGE_TOKEN", "dummy0a1b2c3d4e5f", "dummy1a1b2c3d4e5f", False),
    ],
)
def test_a_resume_refuses_a_changed_variable_but_not_a_rotated_credential(
    monkeypatch, argument, variable, first, second, is_refused
):
    identities = []
    for value in (first, second):
        monkeypatch.setenv(variable, value)
        identities.append(identity_of(argument.replace("VALUE", value)))
        assert value.removeprefix("{a: ").rstrip("}") not in json.dumps(identities[-1])
    changed = [line.partition(":")[0] for line in differences(*identities)]
    assert [key.startswith(argument.partition("=")[0]) for key in changed] == [True] * is_refused


@pytest.mark.system
def test_a_run_that_stored_its_values_in_clear_resumes_and_they_are_not_shown(monkeypatch):
    monkeypatch.setenv("LEVEL", "dummy-easy")
    arguments, code = ["env.level=${oc.env:LEVEL}", "env.password=dummy-word"], "API_KEY = 'dummy-in-code'"
    earlier = identity(checked(*OWN_ENV, *arguments), {"reward code": code})
    assert not list(differences(earlier, identity_of(*arguments, code=code)))
    monkeypatch.setenv("LEVEL", "dummy-hard")
    changes = "\n".join(differences(earlier, identity_of(arguments[0], code="x = 1")))
    assert all(key in changes for key in ("env.level", "env.password", "reward code"))
    assert "dummy" not in changes


def test_the_rewards_source_is_stored_without_its_credentials():
    secret = [
        "API_KEY: str = 'dummy-one'",
        "client = Client(password='dummy-two')",
        "headers = {'Authorization': 'Bearer dummy-three'}",
        "os.environ['HF_TOKEN'] = 'dummy-four'",
        "key = os.environ.get('JUDGE_API_KEY', 'dummy-five')",
        "connect('postgres://me:dummy-six@host/db')",
        "Client('sk-dummy0123456789dummy0123456789')",
    ]
    plain = [
        "ANSWER_KEY = 'final_answer'",
        "end_token = 'END_OF_ANSWER'",
        "call(api_key=settings.api_key, token=access_token_2)",
        "headers = {'Authorization': f'Bearer {settings.token}'}",
        "key = os.environ['JUDGE_API_KEY']",
    ]
    lines = identity_of(code="\n".join(secret + plain))["reward code"].splitlines()
    assert all(CONCEALED in line and "dummy" not in line for line in lines[: len(secret)])
    assert lines[len(secret) :] == plain
    assert concealed("401: dummy-one is wrong") == f"401: {CONCEALED} is wrong"


@pytest.mark.parametrize(
    ("line", "first", "second", "is_refused"),
    [
        ("key = '{}'", "ground_truth_answer_v1", "model_answer_v2", True),
        ("marker_token = '{}'", "FINAL_ANSWER:", "SOLUTION_IS:", True),
        ("secret = '{}'  # concealed in doubt", "elephant", "antelope", True),
        ("token = '{}'", "dummy0a1b2c3d4e5f", "dummy1a1b2c3d4e5f", True),
        ("secret, API_KEY = 'elephant', 1; API_KEY = '{}'; secret = 'elephant'", "dummy-one", "dummy-two", False),
    ],
)
def test_a_resume_compares_all_of_the_rewards_code_but_a_sure_credential(line, first, second, is_refused):
    before, after = (identity_of(code=line.format(value)) for value in (first, second))
    assert bool(list(differences(before, after))) == is_refused
    assert "dummy" not in json.dumps(before)


def test_a_password_that_is_a_plain_word_is_concealed_only_as_a_value_or_as_a_credential(monkeypatch):
    arguments = ["env.task=Write a postgres query", "env.whole=postgres", "env.url=pg://postgres:postgres@db"]
    without = identity_of(*arguments)
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    config, reference = stored(*OWN_ENV, *arguments), "${oc.env:POSTGRES_PASSWORD}"
    saved = [config[f"env.{name}"] for name in ("task", "whole", "url")]
    assert saved == ["Write a postgres query", reference, f"pg://postgres:{reference}@db"]
    assert concealed("Write a postgres query") == "Write a postgres query"
    exported = identity_of(*arguments)
    assert not list(differences(without | {"env.task": f"Write a {reference} query"}, exported))  # as it was released
    monkeypatch.delenv("POSTGRES_PASSWORD")
    assert not list(differences(exported, identity_of(*arguments)))


def test_a_variables_default_is_kept_beside_other_interpolations(monkeypatch):
    defaults = ["/some/default", "'a, b'", "'1.10'", "'null'", "''", "7", "${run.seed}", "${oc.env:UNSET_2,'x y'}"]
    values = {f"case{number}": f"${{oc.env:UNSET,{text}}}/${{run.seed}}" for number, text in enumerate(defaults)}
    monkeypatch.setenv("SET", "something")
    hidden = {"api_key": "${oc.env:SET,dummy-default}", "header": "with ${env.api_key}"}
    write("recipes/mine.yaml", yaml.safe_dump({"env": {"_target_": "mine.Env", **values, **hidden}}))
    config = stored("+recipe=[quickstart,mine]", "run.seed=3")
    again = OmegaConf.create({name: config[f"env.{name}"] for name in values})
    assert list(again.values()) == ["/some/default/3", "a, b/3", "1.10/3", "null/3", "/3", "7/3", "3/3", "x y/3"]
    assert config["env.case0"] == "${oc.env:UNSET,/some/default}/3"
    assert "dummy" not in str(config)


def test_a_secret_is_concealed_however_an_error_spells_it(monkeypatch):
    monkeypatch.setenv("PEM", secret := "dummy-first\\é\ndummy-second")
    checked(*OWN_ENV, "env.pem=${oc.env:PEM}")
    for message in (str({"pem": secret}), json.dumps(secret), secret.splitlines()[0]):
        assert "dummy" not in concealed(message)


@pytest.mark.parametrize("naming", ["run.dir=out/${oc.env:EXP}", "run.name=${oc.env:EXP}"])
def test_a_printed_command_and_the_runs_folder_are_left_as_they_are(rlx, monkeypatch, naming):
    def launch(config, command):
        logging.getLogger("rlx").info("%s\n  %s", config.run.dir, command)

    monkeypatch.setattr(runner, "launch", launch)
    monkeypatch.setenv("EXP", "ablation_seven")
    monkeypatch.setenv("OTHER", "recipe=quickstart")  # private, and by chance a part of the command
    folder, command = rlx(*OWN_ENV, naming, "env.other=${oc.env:OTHER}").splitlines()
    assert "/ablation_seven" in folder
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    assert (words[3], words[-1]) == ("+recipe=quickstart", f"run.dir={folder}")


@pytest.mark.parametrize("arguments", [["env.api_key=dummy-one"], ["-m", "env.api_key=dummy-one,dummy-two"]])
def test_an_unexpected_error_shows_no_secret(monkeypatch, capsys, arguments):
    def launch(config, command):
        raise ZeroDivisionError(config.env.extra_arguments["api_key"])

    monkeypatch.setattr(runner, "launch", launch)
    monkeypatch.setattr(runner, "try_out", lambda config: None)
    with pytest.raises(ZeroDivisionError) as raised:
        call_main([*OWN_ENV, *arguments])
    sys.excepthook(raised.type, raised.value, raised.tb)
    output = "".join(capsys.readouterr())
    assert f"ZeroDivisionError: {CONCEALED}" in output
    assert "dummy" not in output


@pytest.mark.parametrize("key", ["run.dir", "run.name"])
def test_a_name_that_no_folder_can_have_is_refused(rlx, key):
    assert f"error: {key} " in rlx(*OWN_ENV, f"{key}={'x' * 300}", status=2)


@pytest.mark.parametrize(
    "mistake", ["env.password=dummy<value>", "env.api_key=dummy-1,dummy-2", "run.seed=${oc.env:V}", "+recipe=broken"]
)
def test_an_error_quotes_no_secret(rlx, monkeypatch, mistake):
    monkeypatch.setenv("V", "dummy-value")
    write("recipes/broken.yaml", "env:\n  api_key: dummy-value-1: x")
    assert "dummy" not in rlx("env=math", mistake, status=2)


@pytest.mark.parametrize("piece", ["z", "a=", "://a:", "token: ", "sk-", "x='", "x-", "x='a ", "https://a"])
def test_long_text_is_searched_in_linear_time(piece):
    began = time.process_time()
    concealed(piece * (200_000 // len(piece)))
    assert time.process_time() - began < 2
