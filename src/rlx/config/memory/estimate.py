"""This module estimates what each kind of GPU and a node's host hold, and how a run would fit itself."""

from dataclasses import dataclass

from rlx.config.algorithms import DpoConfig, GrpoConfig, PpoConfig, RmConfig, TeacherConfig
from rlx.config.layout import Layout
from rlx.config.memory.choices import (
    PROCESS_BYTES,
    EngineMemory,
    MicroBatch,
    choose_micro_batch,
    engine_share,
    must_offload,
    share_for_training,
)
from rlx.config.memory.lookup import FoundModel, find_model
from rlx.config.memory.sync import baselines_by_node, in_transit, planned_bucket
from rlx.config.memory.training import RankMemory
from rlx.config.optimizers import state_values
from rlx.config.policies import ModelKind
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig

_USUAL_PROMPT = 1024  # tokens, where model.max_seq_len does not bound a sample


@dataclass(frozen=True)
class HeldModel:
    """This is one of the models that the training ranks hold."""

    model: ModelConfig
    kind: ModelKind
    trained: bool


@dataclass(frozen=True)
class RunMemory:
    """This is the estimate for a run. Figures are in bytes, and for one GPU unless they say otherwise."""

    total: float  # that a GPU has
    model: FoundModel
    is_rough: bool  # whether the sizes of any of the run's models are a guess
    left_out: list[str]  # models beside the policy whose size is unknown
    longest: int  # tokens in the longest sample
    longest_episode: int  # and in the longest that an engine samples, which differs under SFT and DPO

    models: list[RankMemory]  # on a training rank, with the policy first if it trains
    overhead: int  # of the processes on a training GPU
    running_engine: float  # on a training GPU: the share of an engine that samples during training, or 0
    micro_batch: MicroBatch | None  # of the first of `models`
    peaks: dict[str, int]  # on a training GPU outside a step, by what the ranks are doing; without the overhead

    engine: EngineMemory | None
    engine_share: float
    offloads: bool  # whether the training ranks move to host memory while the engines sample
    host: int  # on the node that needs the most
    sync_bucket: int  # or 0 in a run that sends no weights

    @property
    def state(self) -> int:
        return sum(model.state for model in self.models)

    def working(self, tokens: int, recompute: bool) -> int:
        """The models take turns, so the largest pass counts."""
        return max(model.working(tokens, recompute) for model in self.models)


def estimate(config: Config, layout: Layout, gpu_bytes: float, can_offload: bool = True) -> RunMemory | None:
    """Estimate for GPUs with so many bytes each. Return None if nothing on this machine tells the model's size.

    `can_offload` says whether the training backend is able to move to host memory while the engines sample.
    """
    if not (found := find_model(config.model)):
        return None
    policy, generation = config.policy, config.generation
    dtype_bytes, longest = 4 if config.model.dtype == "float32" else 2, longest_sample(config)
    longest_episode = config.model.max_seq_len or _USUAL_PROMPT + generation.max_new_tokens
    if not config.model.max_seq_len and (context := found.shape.context_length):
        longest, longest_episode = min(longest, context), min(longest_episode, context)

    on_ranks = models_on_ranks(config)
    sizes = {held.model.name: find_model(held.model) for held in on_ranks if held.model is not config.model}
    sizes[config.model.name] = found

    def on_a_rank(models: list[HeldModel]) -> list[RankMemory]:
        memories = []
        for held in models:
            if size := sizes[held.model.name]:
                shape, lora_rank = size.shape, held.model.lora.rank
                if held.kind == "scalar":  # a critic trains all its weights, also beside a policy with LoRA
                    shape, lora_rank = shape.with_scalar_head(), 0
                ranks, values = len(layout.ranks), state_values(config.optim)
                memories.append(RankMemory(shape, policy, ranks, dtype_bytes, lora_rank, held.trained, values))
        return memories

    models = on_a_rank(on_ranks)
    state, resting = sum(model.state for model in models), sum(model.resting for model in models)
    # Reward models score episodes while the engines sample, so they never leave the GPU.
    staying = sum(model.resting for model in on_a_rank(_reward_models(config)))

    engine = EngineMemory(found.shape, dtype_bytes, generation.tensor_parallel) if layout.replicas else None
    overhead, running_engine, share, offloads = PROCESS_BYTES, 0.0, engine_share(gpu_bytes, None), False
    if engine and models and layout.colocated:
        if generation.package or len(layout.ranks) > 1:  # otherwise the engine is in the rank's process
            overhead += PROCESS_BYTES
        if config.algorithm.staleness:
            share = engine_share(gpu_bytes, state + share_for_training(models[0], engine, gpu_bytes, state, longest))
            running_engine = share * gpu_bytes
        else:
            offloads = can_offload and must_offload(
                engine, gpu_bytes, resting - staying, longest_episode, staying, generation.max_batch_size
            )
            share = engine_share(gpu_bytes, staying if offloads else resting)

    micro_batch, host, peaks, bucket = None, 0, {}, 0
    if models:
        peaks = _peaks_outside_steps(models, config.algorithm.trains)
        model_bytes = dtype_bytes * found.shape.parameters
        if engine and config.algorithm.trains:
            beside_sync = (staying if offloads else resting) + (engine.weights if layout.colocated else 0)
            bucket = planned_bucket(config, model_bytes, gpu_bytes - overhead - beside_sync, gpu_bytes)
            peaks["a weight sync"] = beside_sync + in_transit(layout, bucket, models[0].syncing)
        free = gpu_bytes - overhead - running_engine - state
        micro_batch = choose_micro_batch(
            models[0], free, longest, policy.activation_checkpointing, policy.micro_batch_tokens
        )
        per_rank = sum(model.host_state + model.host_checkpoint for model in models)
        per_rank += resting - staying if offloads else 0
        by_node = baselines_by_node(config, layout, model_bytes)
        by_node[layout.ranks[0].node] += models[0].host_export
        for device in layout.ranks:
            by_node[device.node] += per_rank
        host = max(by_node.values())
    return RunMemory(
        total=gpu_bytes,
        model=found,
        is_rough=any(size.is_rough for size in sizes.values() if size),
        left_out=[name for name, size in sizes.items() if not size],
        longest=longest,
        longest_episode=longest_episode,
        models=models,
        overhead=overhead,
        running_engine=running_engine,
        micro_batch=micro_batch,
        peaks=peaks,
        engine=engine,
        engine_share=share,
        offloads=offloads,
        host=host,
        sync_bucket=bucket,
    )


def _peaks_outside_steps(models: list[RankMemory], trains: bool) -> dict[str, int]:
    peaks = {
        "loading": max(
            sum(earlier.resting for earlier in models[:index]) + model.loading for index, model in enumerate(models)
        )
    }
    if trains:
        peaks["the export"] = sum(model.resting for model in models) + models[0].exporting
    return peaks


def longest_sample(config: Config) -> int:
    """Return the tokens to plan for.

    A model's own context limit is no guide, since it is often far beyond any sample.
    """
    answer = config.generation.max_new_tokens if config.algorithm.samples else _USUAL_PROMPT
    return config.model.max_seq_len or _USUAL_PROMPT + answer


def models_on_ranks(config: Config) -> list[HeldModel]:
    """Lists the models that the training ranks hold, with the policy first if it trains."""
    algorithm, model = config.algorithm, config.model
    kind: ModelKind = "masked" if model.masked else "causal"
    models = []
    if algorithm.trains:
        models.append(HeldModel(model, "scalar" if isinstance(algorithm, RmConfig) else kind, trained=True))
    if isinstance(algorithm, PpoConfig):
        critic = model.auxiliary(algorithm.critic) if algorithm.critic else model
        models.append(HeldModel(critic, "scalar", trained=True))
    if isinstance(algorithm, DpoConfig) or (isinstance(algorithm, GrpoConfig) and algorithm.kl_coef):
        models.append(HeldModel(model, kind, trained=False))
    if isinstance(algorithm, TeacherConfig):
        models += [HeldModel(model.auxiliary(name), "causal", trained=False) for name in algorithm.teacher_names]
    return models + _reward_models(config)


def _reward_models(config: Config) -> list[HeldModel]:
    names = [str(reward.model) for reward in config.rewards.values() if reward.is_reward_model]
    return [HeldModel(config.model.auxiliary(name), "scalar", trained=False) for name in names]
