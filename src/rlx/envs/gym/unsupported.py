"""Finds what rlx cannot train on in a Gym's config or rows, so that it is refused before a model loads."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rlx.envs.gym.layout import AGENT, MODEL, PARAMETERS, Layout, Server

_NO_KEY = "its calls of the model do not say which episode they belong to"
_IMAGES = "it shows the model images, and rlx trains on text only"
UNSUPPORTED_AGENTS = {
    "gdp_pdf_agent": _IMAGES,
    "harbor_agent_general": _NO_KEY,
    "image_tools_agent": _IMAGES,
    "labbench2_vlm_agent": _IMAGES,
    "osworld_agent": _IMAGES,
    "speed_bench_agent": "it measures the speed of a vLLM server, and has no reward to learn from",
}
# These say whose a request is only in the URL of Gym's model server, which passes that on only if rlx started it.
_KEY_IN_URL_ONLY = re.compile(
    r"swe_agents|tau2|pinchbench|\w+_sandboxed_agent|(anyswe|anyterminal|claude_code|cline|codex|harbor|hermes|kilocode"
    r"|nemo_fabric|openclaw|opencode|pi|prime|proof_refinement|simple_strands|terminus_2|verifiers|vibench)_agent"
)
# Files that a server reads only in an episode, unless the setting names another: the setting, the file, its source.
_DOWNLOADS = {
    "wordle": ("", "data/guesses.txt", "Run generate_data.py in that server's folder, which downloads it."),
    "scicode": ("test_data_fpath", "test_data.h5", "Download it as its README says, and set its test_data_fpath."),
    "indian_banking": ("db_fpath", "data/db.json", "Download it as that server's README says."),
}
COHORT_SIZE = "num_rollouts_per_prompt"  # of a verifier that waits for all answers of a group, as GenRM does
_START_VLLM, _PROXY = ("local_vllm_model", "genrm_model"), "local_vllm_model_proxy"
_URL_KEYS = ("base_url", "openai_base_url")
_POLICY_KEYS = ("model_server", "policy_model_server")
_HELPER_KEY = re.compile("judge|user|simulat|grader|critic|retriev")
_MEDIA_PARTS = ("input_image", "image_url", "input_audio", "input_video", "video_url", "input_file")


def server_problems(layout: Layout, server: Server, *, attached: bool = False) -> Iterator[str]:
    """Yield a sentence, with its remedy, for each reason why rlx cannot train with this server."""
    if server.kind == AGENT and (reason := UNSUPPORTED_AGENTS.get(server.implementation)):
        yield f"The agent {server.name} ({server.implementation}) cannot be trained: {reason}. Leave out its rows."
    if server.kind == AGENT and attached and _KEY_IN_URL_ONLY.fullmatch(server.implementation):
        yield (
            f"The agent {server.name} ({server.implementation}) cannot be trained in a Gym that is already running: "
            f"{_NO_KEY}. Have rlx start Gym, with env.configs in place of env.url."
        )
    for key, name in server.values():
        if key.endswith("sandbox_provider") and isinstance(name, str) and name not in layout.config:
            yield (
                f"{server.name} needs a sandbox provider named {name}. Add one of Gym's to env.configs, such as "
                "nemo_gym/sandbox/providers/enroot/configs/enroot.yaml."
            )
    if server.kind == MODEL:
        if not attached and not layout.is_policy(server.name):
            yield from _model_problems(layout, server)
        return
    keys = [key for key, name in server.references().items() if layout.is_policy(name) and _is_helper(server, key)]
    keys += [key for key in layout.keys_with_policy_url(server) if _HELPER_KEY.search(key)]
    for key in keys:
        yield (
            f"{server.name} has the policy as its {key}, and rlx's endpoint answers only the calls that are trained. "
            f"Give it a model of its own in env.overrides.{server.name}.{server.kind}.{server.implementation}.{key} "
            "(docs/gym.md, Judges)."
        )


def _is_helper(server: Server, key: str) -> bool:
    """Tell whether the model under this key judges or simulates. A user's agent may call its policy anything."""
    return bool(_HELPER_KEY.search(key)) or (server.kind != AGENT and key not in _POLICY_KEYS)


def missing_downloads(servers: Iterable[Server]) -> Iterator[str]:
    for server in servers:
        if server.implementation not in _DOWNLOADS:
            continue
        setting, name, remedy = _DOWNLOADS[server.implementation]
        if server.folder and not server.settings.get(setting) and not (server.folder / name).exists():
            yield f"The Gym server {server.name} lacks its data file {server.folder / name}. {remedy}"


def _model_problems(layout: Layout, server: Server) -> Iterator[str]:
    """Yield the problems with the model server of a judge or of a simulated user."""
    where = f"env.overrides.{server.name}.{MODEL}.{server.implementation}"
    if server.implementation in _START_VLLM:
        if not server.settings.get("base_url") and not layout.config.get("ray_head_node_address"):
            yield (
                f"The model server {server.name} would start vLLM on the GPUs that the run uses. Serve its model "
                f"elsewhere, as with cluster.services, and give the URL in {where}.base_url."
            )
    elif server.implementation != _PROXY:
        for key in _URL_KEYS:
            if key in server.settings and not re.search(r"://|\{service\.", str(server.settings[key])):
                yield f"The model server {server.name} has no URL, but {server.settings[key]!r}. Set {where}.{key}."


def group_problems(server: Server, sizes: Sequence[int]) -> Iterator[str]:
    """One of the run's group sizes must suit a verifier that compares a group's answers."""
    wanted = server.settings.get(COHORT_SIZE)
    if wanted and sizes and wanted not in sizes:
        yield (
            f"{server.name} compares {wanted} answers to a prompt, but it would get {sizes[0]}. Give its {COHORT_SIZE} "
            "the value of algorithm.group_size, in env.overrides. If it has rows in the validation data, "
            "validation.samples_per_prompt must be the same."
        )


def external_models(layout: Layout, servers: Iterable[Server]) -> dict[str, str]:
    """Return the URLs of the judges and simulated users among these servers, by the name of each one's model server."""
    models = [server for server in servers if server.kind == MODEL and not layout.is_policy(server.name)]
    return {model.name: url for model in models for key, url in model.values() if key in _URL_KEYS and url}


def sandbox_url(server: Server) -> str | None:
    """Return the URL of the NeMo-Skills sandbox in which the server runs the model's code, if it has one."""
    host, port = (server.settings.get(key) for key in ("sandbox_host", "sandbox_port"))
    return f"http://{host}:{port}" if host and port else None


def check_request(parameters: Mapping[str, Any]) -> None:
    """Raises ValueError if the endpoint would refuse this row's `responses_create_params` in every episode."""
    if (items := parameters.get("input")) is None:
        raise ValueError(f"its {PARAMETERS} have no input. Have Gym collate the data set, which applies its prompt.")
    contents = [item.get("content") for item in items if isinstance(item, dict)] if isinstance(items, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content if isinstance(part, dict)]
    media = [part["type"] for part in parts if part.get("type") in _MEDIA_PARTS]
    media += [key for key in ("audio_data", "audio_path", "audio_paths") if (parameters.get("metadata") or {}).get(key)]
    if media:
        raise ValueError(f"it has an {media[0]}, and rlx trains on text only. Remove the row.")
    if (choice := parameters.get("tool_choice")) not in (None, "auto", "none"):
        raise ValueError(
            f'its tool_choice is {choice!r}, and a forced call is not one that the model sampled. Set it to "auto".'
        )
    text_format = (parameters.get("text") or {}).get("format") or {}
    form = text_format.get("type", "text")
    if form != "text":
        raise ValueError(
            f"its text.format is {form}, and an answer under a grammar is not one that the model sampled. Remove that."
        )
