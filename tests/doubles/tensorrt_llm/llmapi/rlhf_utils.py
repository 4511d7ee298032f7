from tensorrt_llm.signatures import listed


@listed("tensorrt_llm.llmapi.rlhf_utils.WorkerExtension")
class WorkerExtension:
    def finalize_weight_update(self):
        self.engine.model_engine.model_loader.finalize_update_weights()
        self.engine.model_engine.model.process_weights_after_loading()

    def reset_prefix_cache(self):
        with self.engine.control_action(drain=True):
            self.engine.reset_prefix_cache()

    def wait_for_engine_idle(self):
        with self.engine.control_action(drain=True):
            pass
