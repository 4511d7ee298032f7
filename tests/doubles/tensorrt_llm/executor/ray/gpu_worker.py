"""A worker, and the Ray actor around it."""

import asyncio
import json
import os
import pkgutil
import sys
import time
from pathlib import Path

import ray

from tensorrt_llm._torch.pyexecutor.py_executor import PyExecutor
from tensorrt_llm.llmapi.llm_args import ExecutorMemoryType


class RayGPUWorker:
    def __init__(self, arguments, device_id):
        self.engine, self.device_id, self.llm_args = PyExecutor(arguments), device_id, arguments

    def sleep(self, sleep_tags):
        if (config := self.llm_args.sleep_config) is None:
            raise ValueError("Sleep feature is not enabled")
        if self.llm_args.kv_cache_config.use_kv_cache_manager_v2 is not False:
            raise ValueError("Sleep is not supported with the cache manager V2, which this model prefers")
        time.sleep(float(os.environ.get("TRTLLM_DOUBLE_RELEASE_SECONDS", 0)))
        with self.engine.control_action():
            self.engine._released |= {ExecutorMemoryType(tag) for tag in sleep_tags}
            self.engine._prefixes = dict.fromkeys(self.engine._prefixes)
            weights = ExecutorMemoryType.MODEL_WEIGHTS_MAIN
            if weights in self.engine._released and (config.restore_modes or {}).get(weights) in ("NONE", "MEMSET"):
                for parameter in self.engine.model_engine.model.parameters():
                    parameter.data = parameter.data.new_zeros(parameter.shape)

    def wakeup(self, wakeup_tags):
        self.engine._released -= {ExecutorMemoryType(tag) for tag in wakeup_tags}


@ray.remote
class RayWorkerWrapper:
    """Its calls run one after another, while requests are answered beside them."""

    def __init__(self, arguments, rank):
        visible = list(map(int, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
        self._gpu, self._turn = int(ray.get_gpu_ids()[0]), asyncio.Lock()
        worker_class = self._inject_worker_extension(RayGPUWorker, arguments.ray_worker_extension_cls)
        self._worker = worker_class(arguments, visible.index(self._gpu))
        if folder := os.environ.get("TRTLLM_DOUBLE_REPORTS"):
            report = {
                "pid": os.getpid(),
                "gpu": self._gpu,
                "device_id": self._worker.device_id,
                "variables": dict(os.environ),
                "rlx": sys.modules["rlx"].__file__,
                "resources": ray.cluster_resources(),
                "address": ray.get_runtime_context().gcs_address,
            }
            Path(folder, f"worker-{rank}.json").write_text(json.dumps(report))

    @staticmethod
    def _inject_worker_extension(worker_class, extension_cls_name):
        extension = pkgutil.resolve_name(extension_cls_name)
        if taken := [name for name in dir(extension) if not name.startswith("__") and hasattr(worker_class, name)]:
            raise ValueError(f"Worker class already defines {taken}")
        return type("Extended", (worker_class, extension), {})

    async def report_device_id(self):
        async with self._turn:
            return f"GPU-{self._gpu}"

    async def call_worker_method(self, method_name, *args, **kwargs):
        async with self._turn:
            return await asyncio.to_thread(getattr(self._worker, method_name), *args, **kwargs)

    async def answer(self, *request):
        return await self._worker.engine._answer(*request)

    async def abort_request(self, request_id):
        self._worker.engine._aborted.add(request_id)
