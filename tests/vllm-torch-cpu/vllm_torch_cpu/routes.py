"""vLLM's runner for CPUs without Triton never calls the connector that captures and stores routes.

This one calls it where the runner for GPUs does. The capture, the store and the way to the client are vLLM's own.
"""

import numpy as np
import torch
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.cpu_worker import CPUWorker


class Runner(StandaloneCPUModelRunner):
    def initialize_kv_cache(self, kv_cache_config, *args, **kwargs):
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        self._routes = get_aux_output_connector(self.model, self.vllm_config)
        self._routes.initialize_output_storage(kv_cache_config)

    def update_requests(self, scheduler_output):
        super().update_requests(scheduler_output)
        self._routes.begin_step(scheduler_output.aux_output_connector_metadata)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        state = self.execute_model_state
        pending = state and self._routes.prepare_output(state.input_batch)
        output = super().sample_tokens(grammar_output)
        if pending:
            sampled = np.array(list(map(len, output.sampled_token_ids)))
            pending.enqueue_cpu_copy(num_sampled=sampled, num_rejected=np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner = Runner(self.vllm_config, self.device)
