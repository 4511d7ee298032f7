"""One run of `python -m rlx` on a server's example rows, and what came of it."""

import contextlib
import itertools
import re
import shutil
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from examples import Example

from rlx.envs.gym.layout import MODEL, POLICY, Layout
from rlx.envs.gym.unsupported import COHORT_SIZE
from rlx.examples import gym
from tests.support.runs import Child, read_jsonl, write_jsonl

Outcome = dict[str, str]

_BYSTANDER = "example_session_state_mgmt_simple_agent"
_BYSTANDER_CONFIG = "resources_servers/example_session_state_mgmt/configs/example_session_state_mgmt.yaml"
_ROWS, _GROUP_SIZE, _SECONDS = 3, 2, 600
# The first pattern that a refusal matches gives its kind, and its group the detail.
_REFUSALS = (
    ("refused: not text", r"(?:it has an (\w+), and|it shows the model (images),) "),
    ("refused: a package", r"lacks a package: it imports ([^.]+)\."),
    ("refused: a setting", r"(?s)Almost-Server Detected.*?-> (\w+): "),
    ("refused: a judge", r"has the policy as its ([\w.]+),"),
    ("refused: a judge", r"waiting for the model of (\S+)|The model server (\S+) (?:has no URL|would start vLLM)"),
    (
        "refused: a judge",
        r"field '(\w+)' references responses_api_models|key '(\w*(?:judge|genrm|model)\w*)' not found",
    ),
    ("refused: a judge", r"(?s)did not accept its config.*?(\w*(?:judge|genrm|simulator)\w*)"),
    ("refused: a download", r"lacks its data file \S+/(\S+)\. "),
    ("refused: a download", r"(?s)ended with status.*(?:urlopen|'git', 'clone'|ConnectionError|OfflineMode)"),
    ("refused: a sandbox", r"waiting for (the sandbox)|needs a (sandbox provider)"),
    ("refused: a setting", r"Interpolation key '(\w+)' not found|validation errors? for \w+\n +(\w+)"),
    ("refused: a setting", r"Environment variable '(\w+)' not found|are unset.*\n +- \S+\.(\w+)"),
    ("refused: it is a template for other servers", r"which this Gym lacks"),
    ("refused: a setting", r"(has no agent) to play it|have (no input)|did not accept its config:\n\S+ ([^\n]+)"),
    ("refused: rlx cannot train it", r"cannot be trained: ([^.]+)\.|line \d+: ([^.]+)\."),
    ("refused: it does not start", r"(?s)ended with status.*\n *(?:\(\S+\) )?([^\n]*(?:Error|Exception)[^\n]*)"),
    ("refused: it does not start", r"(was not ready within|ended with status \d+)"),
)


def write_model(folder: Path) -> Path:
    """One layer, with a real tokenizer, and room for the longest example."""
    if not folder.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2**18, **sizes)
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def try_server(example: Example, venv: Path, model: Path, folder: Path) -> Outcome:
    shutil.rmtree(folder, ignore_errors=True)
    outcome = _train(example, str(example.config), venv, model, folder / "as_shipped")
    if outcome["verdict"] == "refused: a judge":
        with _broken_judge() as (url, calls):
            config = folder / "with_broken_judge.yaml"
            config.write_text(yaml.safe_dump(_with_judge_at(example, url)))
            again = _train(example, str(config), venv, model, folder / "broken_judge")
        if again["verdict"].startswith("refused"):
            outcome["broken_judge"] = again["verdict"]
        elif not calls:
            outcome["broken_judge"] = "not called for these answers" if again["verdict"] == "trains" else "FAILS ANYWAY"
        else:
            outcome["broken_judge"] = "TRAINED UNNOTICED" if again["verdict"] == "trains" else "episodes fail"
    return outcome


def _train(example: Example, config: str, venv: Path, model: Path, folder: Path) -> Outcome:
    folder.mkdir(parents=True)
    rows = sorted(example.rows(), key=lambda row: len(str(row)))[:_ROWS]
    bystander = next(gym.tasks("train"))
    data = write_jsonl(folder / "rows.jsonl", [*rows, bystander])
    arguments = [
        *("env=gym", f"env.configs=[{config},{_BYSTANDER_CONFIG}]", f"env.python={venv}/bin/python"),
        *(f"model.name={model}", f"data.train={data}", "data.shuffle=false", "run.dir=run", "run.steps=1"),
        *("generation._target_=tests.support.scripted.ScriptedEngine", "generation.script=anything"),
        *(
            f"algorithm.prompts_per_step={len(rows) + 1}",
            f"algorithm.group_size={_GROUP_SIZE}",
            "generation.max_new_tokens=500",
        ),
        *(f"rollout.max_failed_groups={len(rows)}", "rollout.retries=0", "rollout.max_turns=4", "rollout.timeout=90"),
        # Answers with equal rewards would not reach the model's backward pass.
        *("rewards.vowels.function=tests.support.rewards.vowels", "env.start_timeout=60", "checkpoint.every=0"),
    ]
    with contextlib.chdir(folder):
        result = Child(arguments, folder / "log").result(_SECONDS)
    ledger = read_jsonl(folder / "run/ledger.jsonl")
    if result.status and not ledger and "groups in a row failed" not in result.output:
        return _refusal(result.output)
    episodes = read_jsonl(folder / "run/rollouts/step_1.jsonl")
    failures = {entry["task_id"]: entry["failures"] for entry in ledger if entry.get("failures")}
    servers_episodes = [episode for episode in episodes if not episode["task_id"].endswith(f":{len(rows)}")]
    if any(task_id.endswith(f":{len(rows)}") for task_id in failures):
        return {"verdict": "DISTURBS ANOTHER", "detail": ""}
    if result.status or failures or not servers_episodes:
        cause = next(itertools.chain(*failures.values()), result.output.rpartition("error: ")[2])
        return {"verdict": "episodes fail", "detail": _cell(cause.rpartition("RuntimeError: ")[2])}
    return {"verdict": "trains", "detail": str(len(servers_episodes))}


def _refusal(output: str) -> Outcome:
    message = output.partition("error: ")[2]
    for verdict, pattern in _REFUSALS:
        if found := re.search(pattern, message):
            detail = next((group for group in found.groups() if group), "")
            return {"verdict": verdict, "detail": _cell(detail)}
    return {"verdict": "UNEXPLAINED", "detail": _cell(message or output[-200:])}


def _cell(text: str) -> str:
    """The text on one line of a table, without paths and URLs."""
    text = re.sub(r"(?<![\w:/])/[\w./-]*/|https?://\S+", "", text).replace("|", "/")
    return " ".join(text.split())[:110]


@contextlib.contextmanager
def _broken_judge() -> Iterator[tuple[str, list[str]]]:
    """Gives its URL, and the list of the calls that it has had."""
    calls: list[str] = []

    class Handler(BaseHTTPRequestHandler):
        """This handler answers every call with an error."""

        def do_POST(self) -> None:
            calls.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(500)

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", calls
        server.shutdown()


def _with_judge_at(example: Example, url: str) -> dict[str, Any]:
    """The server's config, in which one model server at that URL takes the place of every model but the policy."""
    config = yaml.safe_load(example.config.read_text())
    for server in Layout(config).servers.values():
        if server.kind == MODEL:
            del config[server.name]
        if COHORT_SIZE in server.settings:
            config[server.name][server.kind][server.implementation][COHORT_SIZE] = _GROUP_SIZE
        for key, value in server.values():
            if isinstance(value, dict) and value.get("type") == MODEL:
                value["name"] = POLICY if key in ("model_server", "policy_model_server") else "judge"
    judge = {"entrypoint": "app.py", "base_url": url, "api_key": "unused", "model": "judge"}
    judge |= {"return_token_id_information": False, "uses_reasoning_parser": False}
    return config | {"judge": {MODEL: {"vllm_model": judge}}}
