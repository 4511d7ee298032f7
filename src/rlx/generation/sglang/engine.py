"""Drives an SGLang server, which listens on loopback and answers only to this process's key."""

import asyncio
import base64
import json
import os
import pickle
import secrets
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch

from rlx.errors import RunError
from rlx.generation import gpu_memory
from rlx.generation.external import ExternalEngine, Sampled, SampledTokens
from rlx.generation.span import Span
from rlx.records import Sampling

_LOADER = "rlx.generation.sglang.server.load"
_MARGIN = 8  # tokens at the end of its context that SGLang keeps for itself
_MEMORY = ["kv_cache", "cuda_graph"]  # besides the weights


class SglangEngine(ExternalEngine):
    """This is the adapter for `generation=sglang`."""

    async def launch(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex(32)
        variables = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1", "SGLANG_HOST_IP": "127.0.0.1"}
        if self.device == "cpu":
            variables["SGLANG_USE_CPU_ENGINE"] = "1"
        if self.sharing.colocated:  # training ranks leave unequal amounts of memory free, which it would refuse
            variables["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "0"
        private = {"host": "127.0.0.1", "port": port, "api_key": key, "admin_api_key": key}
        arguments = self._arguments() | self.config.engine_options | private
        variables |= os.environ
        if self.span:  # the driver's own values would be right for one node at most
            variables["SGLANG_HOST_IP"] = self.span.address
            # This tells it that the store is already open, or it would wait for that port to become free.
            variables["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"tcp://{arguments['dist_init_addr']}"
        command = [sys.executable, "-P", "-m", "rlx.generation.sglang.server"]
        self._server = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE, env=variables)
        assert self._server.stdin is not None
        self._server.stdin.write(json.dumps(arguments).encode())  # not on the command line, which all users can read
        self._server.stdin.close()
        self._http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}"},
            timeout=aiohttp.ClientTimeout(None),  # the driver watches for stalls
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),  # the server closes idle ones after 5 s
        )
        while not await self._is_up():
            if self._server.returncode is not None:
                raise RuntimeError(f"its server ended with status {self._server.returncode}")
            await asyncio.sleep(0.2)
        if self.span and self.span.follows:  # it takes no calls, which would show that its server has gone
            self._watching = asyncio.create_task(self._end_with_server())
        else:
            self._scratch = tempfile.TemporaryDirectory(prefix="rlx-")

    async def _end_with_server(self) -> None:
        await self._server.wait()
        os._exit(1)

    def _arguments(self) -> dict[str, Any]:
        config, model = self.config, self.model
        on_cpus = {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 2**15}
        return {
            **(self._gpu_arguments() if self.device == "cuda" else on_cpus),
            "model_path": model.name,
            "tokenizer_path": model.tokenizer,
            "dtype": self.dtype,
            "trust_remote_code": model.trust_remote_code,
            "json_model_override_args": json.dumps(model.config_overrides),
            "context_length": self.max_seq_len and self.max_seq_len + _MARGIN,
            "max_running_requests": self.capacity,
            "tp_size": config.tensor_parallel,
            **(_multi_node_arguments(self.span) if self.span else {}),
            "ep_size": config.tensor_parallel if config.expert_parallel else 1,
            **({"enable_return_routed_experts": True} if self.route_layout else {}),
            "custom_weight_loader": [_LOADER],
            "log_level": "warning",
        }

    def _gpu_arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"enable_memory_saver": self.sharing.sleeps}
        if "mem_fraction_static" not in self.config.engine_options:
            # Its fraction is for weights and cache, and is of the memory that is free before it loads the weights.
            fraction = gpu_memory.fraction_of_free(self.sharing.memory_share)
            # All nodes must size their caches alike. It goes by the fullest GPU, whose fraction is the largest.
            arguments["mem_fraction_static"] = self.span.largest("fraction", fraction) if self.span else fraction
        return arguments

    async def _is_up(self) -> bool:
        try:
            async with self._http.get("/health") as response:
                return response.ok
        except aiohttp.ClientConnectionError:
            return False

    async def sample(
        self, name: str, prompt_ids: list[int], sampling: Sampling, seed: int, known_routes: int
    ) -> Sampled:
        parameters = {  # every field, since unset ones may come from the checkpoint
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "sampling_seed": seed,
            "stop": list(sampling.stop),
            "stop_token_ids": list(sampling.stop_token_ids),
            "no_stop_trim": True,
            "skip_special_tokens": False,
        }
        request: dict[str, Any] = {"input_ids": prompt_ids, "sampling_params": parameters, "rid": name}
        request["return_sampling_mask" if sampling.return_kept_sets else "return_logprob"] = True
        if sampling.return_routes:
            request |= {"return_routed_experts": True, "routed_experts_start_len": known_routes}
        reply = json.loads(await self._post("generate", **request))
        tokens = _tokens_with_kept_sets(reply) if sampling.return_kept_sets else _tokens(reply)
        routes = reply["meta_info"].get("routed_experts")
        return Sampled(tokens, np.frombuffer(base64.b64decode(routes), np.int32) if routes else None)

    async def abort(self, names: list[str]) -> None:
        await asyncio.gather(*(self._post("abort_request", rid=name) for name in names))

    async def pause_generation(self, *, sleep: bool) -> None:
        await self._post("flush_cache?timeout=60")  # which also waits for the last aborted step
        if sleep:
            await self._post("release_memory_occupation", tags=["weights", *_MEMORY])

    async def wake(self) -> None:
        await self._post("resume_memory_occupation", tags=["weights"])

    async def begin_update(self) -> None:
        await self._post("begin_weight_update")

    async def receive(self, messages: list[str]) -> list[Any]:
        """SGLang passes named tensors to a loader of one's choice. Ours reads the name, and answers in a file."""
        reply = Path(self._scratch.name, "answers")
        named = ([(json.dumps([message, str(reply)]), torch.zeros(1))] for message in messages)
        payloads = [base64.b64encode(pickle.dumps(tensors)).decode() for tensors in named]
        await self._post(
            "update_weights_from_tensor", serialized_named_tensors=payloads, load_format=_LOADER, flush_cache=False
        )
        answers = json.loads(reply.read_text())
        if errors := [error for _, error in answers if error]:
            raise RunError(f"generation=sglang could not load the weights:\n{errors[0]}")
        return [answer for answer, _ in answers]

    async def end_update(self) -> list[int]:
        digests = await self.receive([""] * self.config.tensor_parallel)
        await self._post("end_weight_update")
        return digests

    async def resume_generation(self, *, slept: bool) -> None:
        if slept:  # only now, when the buckets have left the device
            await self._post("resume_memory_occupation", tags=_MEMORY)

    async def close(self) -> None:
        await self._http.close()
        self._scratch.cleanup()

    async def _post(self, route: str, **body: Any) -> str:
        try:
            async with self._http.post(f"/{route}", json=body) as response:
                text = await response.text()
        except aiohttp.ClientError:
            self.die()
        if not response.ok or (route.endswith(("_update", "_tensor")) and not json.loads(text)["success"]):
            raise RunError(f"generation=sglang refused /{route} with status {response.status}: {text:.2000}")
        return text


def _multi_node_arguments(span: Span) -> dict[str, Any]:
    return {"nnodes": span.nodes, "node_rank": span.node_rank, "dist_init_addr": f"{span.leader_address}:{span.port}"}


def _tokens(reply: dict[str, Any]) -> SampledTokens:
    return [(id, logprob) for logprob, id, *_ in reply["meta_info"].get("output_token_logprobs") or ()]


def _tokens_with_kept_sets(reply: dict[str, Any]) -> SampledTokens:
    """SGLang's usual log-probabilities ignore top-p and top-k. Those that come with its sampling mask do not."""
    logprobs, kept_sets = (
        reply["meta_info"].get(f"output_token_sampling_{name}") or () for name in ("logprobs", "mask")
    )
    # After an abort they may differ in length, and the next call samples the rest again.
    is_aborted = reply["meta_info"]["finish_reason"]["type"] == "abort"
    return list(zip(reply.get("output_ids") or (), logprobs, kept_sets, strict=not is_aborted))
