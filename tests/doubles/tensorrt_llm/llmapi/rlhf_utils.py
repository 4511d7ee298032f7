from tensorrt_llm.signatures import listed


@listed("tensorrt_llm.llmapi.rlhf_utils.WorkerExtension")
class WorkerExtension:
    """As in the older versions, which have no finalize_weight_update."""

    def reset_prefix_cache(self):
        with self.engine.control_action(drain=True):
            self.engine.reset_prefix_cache()

    def wait_for_engine_idle(self):
        with self.engine.control_action(drain=True):
            pass
