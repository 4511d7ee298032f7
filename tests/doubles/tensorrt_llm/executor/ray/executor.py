"""Starts Ray and the workers as the real executor does: Ray at construction, and the workers at set-up."""

import asyncio
import itertools
import os
from functools import partial

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tensorrt_llm.executor.ray.gpu_worker import RayWorkerWrapper
from tensorrt_llm.llmapi import RequestOutput

_KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


class RayExecutor:
    def __init__(self, arguments):
        assert os.environ.get("TLLM_RAY_FORCE_LOCAL_CLUSTER") == "1", "it would join any Ray that runs on this machine"
        self._arguments, self._size = arguments, arguments.tensor_parallel_size
        self._request_ids, self.running, self._workers = itertools.count(), 0, []
        os.environ.update(_KEEP_GPUS_VISIBLE)
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(self._size)))
        # The real one gives no counts. The pretended GPUs need theirs, and the CPUs are left to Ray.
        options = {"include_dashboard": False, "namespace": "trtllm", "runtime_env": {"env_vars": _KEEP_GPUS_VISIBLE}}
        ray.init(address="local", num_gpus=self._size, **options)

    async def start_workers(self):
        group = placement_group([{"GPU": self._size, "CPU": self._size}], strategy="PACK")
        options = {
            "num_gpus": 1,
            "runtime_env": {"env_vars": dict(os.environ) | {"TLLM_DISABLE_MPI": "1"}},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0),
        }
        for rank in reversed(range(self._size)):  # so that the ranks need not be in the order of their GPUs
            self._workers.insert(0, RayWorkerWrapper.options(**options).remote(self._arguments, rank))
        await self.call("report_device_id")

    async def call(self, method, *args, **kwargs):
        if method == "report_device_id":
            return await asyncio.gather(*(worker.report_device_id.remote() for worker in self._workers))
        calls = [worker.call_worker_method.remote(method, *args, **kwargs) for worker in self._workers]
        return await asyncio.gather(*calls)

    def submit(self, prompt_ids, parameters, stops):
        worker = self._workers[len(prompt_ids) % self._size]  # so that each one's weights matter
        request_id, self.running = next(self._request_ids), self.running + 1
        answer = self._wait(worker.answer.remote(request_id, prompt_ids, parameters, stops))
        return RequestOutput(answer, partial(self._abort, worker, request_id), parameters)

    def shutdown(self):
        for worker in self._workers:
            ray.kill(worker)
        ray.shutdown()

    async def _wait(self, answer):
        try:
            return await answer
        except ray.exceptions.RayActorError:
            await asyncio.Event().wait()  # the real answers come over a socket, which tells nothing of a death
        finally:
            self.running -= 1

    def _abort(self, worker, request_id):
        ray.get(worker.abort_request.remote(request_id))
