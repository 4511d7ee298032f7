"""Reads Gym's resolved config as a set of servers: which refers to which, and which agent a row goes to."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rlx.config.secrets import is_secret
from rlx.errors import suggest

AGENT, RESOURCES, MODEL = "responses_api_agents", "resources_servers", "responses_api_models"
ENVIRONMENT = "environment_servers"
POLICY = "policy_model"
PARAMETERS = "responses_create_params"  # the part of a row that is the request to the model
_JUDGE_SWITCHES = ("should_use_judge", "use_judge", "enable_llm_judge")


@dataclass(frozen=True)
class Server:
    """This is one server in Gym's config: an agent, a resources server, a model server or an environment server."""

    name: str
    kind: str
    implementation: str  # its folder's name, such as simple_agent
    settings: Mapping[str, Any]
    folder: Path | None = None  # None in a Gym that rlx did not start

    @property
    def url(self) -> str:
        return f"http://{self.settings['host']}:{self.settings['port']}"

    @property
    def root(self) -> Path:
        """This is where its package lies: Gym's site-packages, or the user's folder."""
        assert self.folder is not None
        return self.folder.parents[len(Path(self.implementation).parts)]

    def values(self) -> Iterator[tuple[str, Any]]:
        """Yield each setting, however deep, under its dotted key. A reference to a server is one value."""
        return _flattened("", self.settings)

    def references(self) -> dict[str, str]:
        """Return the names of the servers that it calls, by the key that names each. A judge may be switched off."""
        references = {key: value["name"] for key, value in self.values() if _is_reference(value)}
        judge_is_off = any(self.settings.get(switch) is False for switch in _JUDGE_SWITCHES)
        return {key: name for key, name in references.items() if not (judge_is_off and "judge" in key)}


@dataclass(frozen=True)
class Route:
    """A route is what a row says about the agent that should play it."""

    agent_ref: str | None
    task_source: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        reference = row.get("agent_ref") or {}
        source = row.get("task_source") or None
        if not isinstance(reference, dict) or not isinstance(reference.get("name") or "", str):
            raise ValueError('agent_ref must be {"type": "responses_api_agents", "name": ...}.')
        if not isinstance(source or "", str):
            raise ValueError("task_source must be the name of a Gym server.")
        return cls(reference.get("name") or None, source)


class Layout:
    """A layout is the set of servers in a Gym config.

    With `folders`, it has only those that Gym has accepted as servers, and where each lies.
    """

    def __init__(self, config: Mapping[str, Any], folders: Mapping[str, str] | None = None) -> None:
        self.config = config
        self.servers: dict[str, Server] = {}
        for name, block in config.items():
            kind = next(iter(block), None) if isinstance(block, Mapping) else None
            if kind in (AGENT, RESOURCES, MODEL, ENVIRONMENT) and isinstance(block[kind], Mapping):
                for implementation, settings in block[kind].items():
                    folder = Path(folders[name]) if folders and name in folders else None
                    if isinstance(settings, Mapping) and (folder or folders is None):
                        self.servers[name] = Server(name, kind, implementation, settings, folder)
        self.agents = [name for name, server in self.servers.items() if server.kind == AGENT]

    @functools.cached_property
    def _secrets(self) -> list[str]:
        named = [(key.rpartition(".")[2].upper(), value) for key, value in _flattened("", self.config)]
        # Not every name that ends in KEY: Gym's configs call columns so.
        keys = [(name, value) for name, value in named if not name.endswith("KEY") or name.endswith("API_KEY")]
        texts = {value for name, value in keys if isinstance(value, str) and is_secret(name, value)}
        return sorted(texts, key=len, reverse=True)

    def concealed(self, text: str) -> str:
        """Return the text without the config's keys and tokens, which servers echo in results and errors."""
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text

    def is_policy(self, server_name: str) -> bool:
        """Tell whether that is a model server in front of rlx's endpoint."""
        if (server := self.servers.get(server_name)) is None:  # a part of a config, as the converter has
            return server_name == POLICY
        return server.kind == MODEL and (server_name == POLICY or bool(self.keys_with_policy_url(server)))

    def keys_with_policy_url(self, server: Server) -> list[str]:
        urls = self.config.get("policy_base_url") or []
        return [key for key, value in server.values() if value in ([urls] if isinstance(urls, str) else urls)]

    def used_by(self, agent: str) -> list[Server]:
        """Return the agent, and every server that its episodes may reach."""
        names = [agent]
        for name in names:  # the list grows as references are found
            references = self.servers[name].references().values()
            names += [other for other in dict.fromkeys(references) if other in self.servers and other not in names]
        return [self.servers[name] for name in names]

    def entry_server(self, agent: str) -> Server:
        """Return the server whose /run plays an episode.

        Most environment servers only relay it, and those are left out.
        """
        for server in self.servers.values():
            if server.implementation == "single_agent_turn_legacy" and agent in server.references().values():
                return server
        return self.servers[agent]

    def agent_for(self, route: Route, default: str | None) -> str:
        """Choose a row's agent in Gym's own order: agent_map, agent_ref, task_source.

        Raises ValueError, with the remedy.
        """
        mapping = self.config.get("agent_map") or {}
        mapped = next(
            (mapping[key] for key in (route.agent_ref, route.task_source, "_default") if key in mapping), None
        )
        agent = mapped or route.agent_ref
        if not agent and route.task_source:
            agent = self._agent_of_source(route.task_source, default)
        agent = agent or default or (self.agents[0] if len(self.agents) == 1 else None)
        if not agent:
            raise ValueError(f"it has no agent_ref or task_source. Set env.agent. {suggest('', self.agents)}")
        if agent not in self.agents:
            raise ValueError(f"it is for the agent {agent}, which this Gym lacks. {suggest(agent, self.agents)}")
        return agent

    def _agent_of_source(self, source: str, default: str | None) -> str:
        """A task_source is the server that declared the row's data set."""
        if source in self.agents:
            return source
        if source not in self.servers or self.servers[source].kind != RESOURCES:
            known = [name for name, server in self.servers.items() if server.kind in (AGENT, RESOURCES)]
            raise ValueError(
                f"its task_source is {source}, which this Gym lacks. Add its config to env.configs, or name an agent "
                f"for it in env.overrides.agent_map. {suggest(source, known)}"
            )
        pinned = {data["agent"] for data in self.servers[source].settings.get("datasets") or () if data.get("agent")}
        used = {name: self.servers[name].settings.get("resources_server") or {} for name in self.agents}
        callers = [name for name, reference in used.items() if reference.get("name") == source]
        candidates = sorted(pinned or callers)
        if len(candidates) == 1:
            return candidates[0]
        if default and default in candidates:
            return default
        raise ValueError(
            f"its task_source {source} has {' and '.join(candidates) or 'no agent'} to play it. Choose one agent "
            f"with +env.overrides.agent_map.{source}=AGENT."
        )


def _is_reference(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in (AGENT, RESOURCES, MODEL) and "name" in value


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and not _is_reference(value):
        for name, inner in value.items():
            yield from _flattened(f"{key}.{name}" if key else str(name), inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _flattened(key, inner)
    else:
        yield key, value
