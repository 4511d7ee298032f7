"""Starts everything that a config names, in order, and hands it to the algorithm's loop complete."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, cast

from rlx.algorithms.episodes import passes_dynamic_sampling
from rlx.algorithms.samples import keep_least_likely_tokens
from rlx.artifacts.checkpoints import RunState
from rlx.artifacts.episode_files import EpisodeFiles, EpisodeFilesByWorkers
from rlx.artifacts.recorder import MetricsRecorder
from rlx.artifacts.rollout_writer import RolloutWriter
from rlx.artifacts.run import RolloutBuffer, Run, Validate
from rlx.artifacts.run_folder import RunFolder
from rlx.artifacts.saving import CheckpointSaver
from rlx.artifacts.stopping import Stopper
from rlx.builder.engines import EngineStarter
from rlx.builder.environments import run_context
from rlx.builder.experiment import Experiment
from rlx.builder.model_files import ModelFiles
from rlx.builder.models import Models, policy_kind, start_models
from rlx.builder.ranks import ModelStarter, check_backend, measure_gpus, start_ranks
from rlx.builder.rollout_workers import WorkersEnvs, start_workers
from rlx.chat.format import ChatFormat
from rlx.chat.samples import supervised_sample
from rlx.chat.thinking import check_thinking_budget
from rlx.cluster.base import Cluster
from rlx.cluster.placement import Placement
from rlx.config.algorithms import GrpoConfig, JustGrpoConfig
from rlx.config.build import build
from rlx.config.clusters import RayConfig
from rlx.config.diffusion import Diffusion
from rlx.config.routers import warn_of_idle_freezing
from rlx.config.schema import Config
from rlx.data.batches import SupervisedBatches, SupervisedValidationSet
from rlx.data.order import Order
from rlx.errors import users_code
from rlx.generation.engines import Engines
from rlx.models.download import hub_id
from rlx.policy.base import Policy
from rlx.policy.profiler import Profiler
from rlx.policy.rank_checksums import checksums_by_ranks
from rlx.process.concurrency import gather
from rlx.records import Metrics, Sampling, required
from rlx.rollout.collector import RolloutCollector
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.env_state import ENV_STATE, StatefulEnvs
from rlx.rollout.evaluation import Evaluation
from rlx.rollout.groups import GroupPlayer, Player
from rlx.rollout.pool import WorkerPool
from rlx.rollout.validation import Validation
from rlx.rollout.worker import RolloutWorker
from rlx.trainers import rl
from rlx.trainers.learner import Learner, SelectTokens
from rlx.trainers.mismatch import MismatchCheck, MismatchLimit
from rlx.trainers.reward_validation import validate_by_reward
from rlx.trainers.supervised import SupervisedLearner


@dataclass(frozen=True)
class Loop:
    """These are the arguments of the function that `algorithm._target_` names."""

    run: Run
    parts: dict[str, Any]  # the others, by their names


@dataclass(frozen=True)
class _RolloutParts:
    """This is all that has been started in a run that plays episodes."""

    chat_format: ChatFormat
    models: Models
    engines: Engines
    worker: GroupPlayer
    envs: StatefulEnvs
    sampling: Sampling
    files: EpisodeFiles
    rollout_writer: RolloutWriter


@asynccontextmanager
async def build_loop(
    experiment: Experiment, folder: RunFolder, state: RunState, stopper: Stopper, recorder: MetricsRecorder
) -> AsyncIterator[Loop]:
    """Start the run from `state`. All that was started is closed when the block ends, or when the start fails."""
    # The processes go last, since the environment's servers and a checkpoint in progress still need them.
    async with AsyncExitStack() as processes, AsyncExitStack() as cleanup:
        builder = Builder(experiment, folder, state, stopper, recorder, processes=processes, cleanup=cleanup)
        yield await stopper.unless_stopped(builder.build())


class Builder:
    """The builder starts the parts of one launch. The cheapest come first, so that a mistake shows early."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        state: RunState,
        stopper: Stopper,
        recorder: MetricsRecorder,
        *,
        processes: AsyncExitStack,
        cleanup: AsyncExitStack,
    ) -> None:
        """`processes` will close the nodes, the ranks and the engines, and `cleanup` everything else."""
        self._experiment = experiment
        self._config = experiment.config
        self._folder = folder
        self._state = state
        self._stopper = stopper
        self._recorder = recorder
        self._processes = processes
        self._cleanup = cleanup
        self._model_files = ModelFiles(experiment.config)
        self._today = datetime.fromisoformat(folder.manifest["created"])  # for chat templates, also after a resume

    async def build(self) -> Loop:
        config = self._config
        if config.algorithm.trains:
            check_backend(config.policy, config.model, policy_kind(config))
            warn_of_idle_freezing(config)
        cluster: Cluster = build(config.cluster)
        if cluster.is_local and self._experiment.rollout_workers:  # only Ray lets workers call engines directly
            cluster = build(replace(config.cluster, _target_=RayConfig._target_, extra_arguments={}))
        nodes = await self._processes.enter_async_context(cluster.allocate(self._folder.path.absolute()))
        placement = Placement(config, nodes, is_local=cluster.is_local)
        if not config.needs_engines:
            chat_format = ChatFormat(config.model, self._today)
            models = await self._start_models(await self._start_ranks(placement), chat_format)
            return self._supervised_loop(models, chat_format)
        started = await self._start_rollout_parts(placement)
        if config.validates_by_reward:
            await started.engines.make_room()  # until a validation is due
            return self._supervised_loop(started.models, started.chat_format, started)
        return await self._rl_loop(started, placement) if config.algorithm.trains else self._evaluation_loop(started)

    async def _rl_loop(self, started: _RolloutParts, placement: Placement) -> Loop:
        config, state, data = self._config, self._state, self._experiment.data
        models, engines, component_weights_of = started.models, started.engines, self._experiment.reward_manager.weights
        policy = required(models.policy)

        order = Order(required(data.train), config.run.seed, config.data.shuffle)
        rollouts = RolloutCollector(
            config,
            order,
            started.worker,
            started.sampling,
            envs=started.envs,
            steps_done=lambda: state.step,
            keep=partial(passes_dynamic_sampling, cast(GrpoConfig, config.algorithm), component_weights_of),
            state=state.data,
            buffered=await started.files.read_buffer(state.step, order.at) if state.step else {},
        )

        limit = MismatchLimit.of(config, placement.layout.device == "cuda", started.chat_format.tokenizer.has_experts)
        learner = Learner(
            config,
            policy,
            component_weights_of=component_weights_of,
            mismatch_check=MismatchCheck(policy, engines.pool, started.sampling, limit, state.step),
            advantage=self._experiment.plugins.advantage,
            select_tokens=_token_selection(config),
            reference=models.reference,
            teachers=models.teachers,
            critic=models.critic,
            loss=self._experiment.plugins.loss,
        )

        validate = None
        if data.validation:
            validation = Validation(config, data.validation, started.worker, started.sampling, started.rollout_writer)
            validate = _keeping_env_state(partial(rl.validate, validation, learner, engines), rollouts, state)
        export = partial(self._export_model, policy, started.chat_format)
        run = self._new_run(models, started, validate, export, rollouts.rollout_buffer)
        self._cleanup.push_async_callback(rollouts.close)
        return Loop(run, {"rollouts": rollouts, "learner": learner, "engines": engines})

    def _evaluation_loop(self, started: _RolloutParts) -> Loop:
        tasks = required(self._experiment.data.train)
        folder, writer = self._folder, started.rollout_writer
        evaluation = Evaluation(
            self._config, tasks, started.worker, started.sampling, folder, writer, self._state, started.envs
        )
        run = self._new_run(started.models, started, validate=None, export=evaluation.write_results)
        return Loop(run, {"evaluation": evaluation})

    def _supervised_loop(self, models: Models, chat_format: ChatFormat, started: _RolloutParts | None = None) -> Loop:
        """`started` is given where the run validates by reward."""
        config, data = self._config, self._experiment.data
        policy = required(models.policy)

        tokenize = partial(supervised_sample, config, chat_format)
        order = Order(required(data.train), config.run.seed, config.data.shuffle)
        batches = SupervisedBatches(order, tokenize, config.algorithm.prompts_per_step, self._state.data)
        learner = SupervisedLearner(config, policy, models.reference)

        validate: Validate | None = None
        if data.validation:
            validate = partial(learner.validate, SupervisedValidationSet(config, data.validation, tokenize))
            if started:
                tasks = required(data.played_validation)
                validation = Validation(config, tasks, started.worker, started.sampling, started.rollout_writer)
                by_reward = partial(validate_by_reward, validate, validation, started.engines)
                validate = _carrying_env_state(by_reward, started.envs, batches, self._state)
        run = self._new_run(models, started, validate, export=partial(self._export_model, policy, chat_format))
        return Loop(run, {"batches": batches, "learner": learner})

    async def _start_rollout_parts(self, placement: Placement) -> _RolloutParts:
        config, experiment = self._config, self._experiment
        engine_starter = EngineStarter(config, placement, self._folder.path.absolute(), self._model_files)
        players = await (self._start_workers if experiment.rollout_workers else self._start_environment)(placement)
        chat_format = ChatFormat(config.model, self._today)
        _check_chat_format(chat_format, experiment)

        async def start_rewards_and_models() -> Models:
            # A reward module may load a model on import, which must count when the ranks measure their free memory.
            await experiment.reward_manager.start_processes()
            starter = await self._start_ranks(placement)
            await experiment.reward_manager.start_graders(
                chat_format.tokenizer, config, self._today, starter.start_reward_model, experiment.columns()
            )
            return await self._start_models(starter, chat_format)

        loading = asyncio.create_task(start_rewards_and_models())
        models, engines = await gather(loading, engine_starter.start(loading, self._processes))
        rewards, hooks = experiment.reward_manager, experiment.environments.hooks
        player: Player
        envs: StatefulEnvs
        if isinstance(players, WorkerPool):
            await players.connect(engines.pool)
            player, envs = players, WorkersEnvs(players, hooks)
        else:
            player = RolloutWorker(experiment.env.play, engines.pool, chat_format, players, config.rollout, rewards)
            envs = hooks
        worker = GroupPlayer(player, chat_format, config.rollout, rewards)
        sampling = Sampling(
            config.generation.max_new_tokens,
            config.generation.temperature,
            top_p=config.generation.top_p,
            top_k=config.generation.effective_top_k,
            return_kept_sets=config.replays_kept_sets,
            return_routes=config.replays_routes,
            stop=tuple(config.generation.stop),
            stop_token_ids=chat_format.endings.token_ids,
            thinking_budget=config.generation.thinking_budget,
        )
        files = EpisodeFiles(self._folder)
        if isinstance(players, WorkerPool) and config.episodes_have_bulk:
            files = EpisodeFilesByWorkers(self._folder, players.with_worker)
        rollout_writer = RolloutWriter(config.run, files.write_rollouts)
        return _RolloutParts(chat_format, models, engines, worker, envs, sampling, files, rollout_writer)

    async def _start_workers(self, placement: Placement) -> WorkerPool:
        experiment, state = self._experiment, self._state
        self._cleanup.push_async_callback(experiment.reward_manager.close)
        env_state = state.data.get(ENV_STATE, {}) if state.step else None
        return await start_workers(experiment, placement, self._folder.path, self._today, env_state, self._cleanup)

    async def _start_environment(self, placement: Placement) -> Endpoint:
        """Start the environment, and return the endpoint through which its agents reach the policy."""
        config, experiment = self._config, self._experiment
        endpoint = Endpoint(config.endpoint, hub_id(config.model.name))
        for part in (endpoint, experiment.env, experiment.reward_manager):
            self._cleanup.push_async_callback(part.close)
        context = run_context(config, self._folder.path, endpoint.base_url, validates=bool(experiment.data.validation))
        context = replace(context, _nodes=placement.node_starters(self._processes))
        with users_code("The environment"):
            await experiment.env.start(context)
        experiment.check_names()
        experiment.environments.hooks.restore(self._state.data.get(ENV_STATE, {}), self._state.step)
        self._cleanup.callback(experiment.environments.hooks.note_final_state)
        return endpoint

    async def _start_ranks(self, placement: Placement) -> ModelStarter:
        ranks = await start_ranks(placement, self._experiment.user_modules, self._processes)
        gpu_memory = await measure_gpus(ranks, placement.layout.device)
        return ModelStarter(self._config, placement, ranks, gpu_memory, self._model_files, self._state.micro_batches)

    async def _start_models(self, starter: ModelStarter, chat_format: ChatFormat) -> Models:
        """Start the learner's models, with the weights of the last checkpoint if there is one."""
        if self._state.step and self._config.algorithm.trains:
            await self._folder.checkpoints.check_weights(self._state.step, partial(checksums_by_ranks, starter.ranks))
        models = await start_models(self._config, starter, chat_format.tokenizer)
        if step := self._state.step:
            for name, model in models.trained.items():
                await model.load(self._folder.checkpoints.path(step) / name)
            self._folder.prune(self._config)  # a kill may have come before the last pruning
        return models

    def _new_run(
        self,
        models: Models,
        started: _RolloutParts | None,
        validate: Validate | None,
        export: Callable[[], Awaitable[None]],
        rollout_buffer: Callable[[], RolloutBuffer] = dict,
    ) -> Run:
        config, folder = self._config, self._folder
        note_duration = partial(self._stopper.note_duration, "save")
        checksums_of = partial(checksums_by_ranks, models.ranks)
        files = started.files if started else EpisodeFiles(folder)
        rollout_writer = started.rollout_writer if started else RolloutWriter(config.run, files.write_rollouts)
        saver = CheckpointSaver(
            config, folder, models.trained, checksums_of, note_duration, rollout_writer.wait, files.write_buffer
        )
        self._cleanup.push_async_callback(rollout_writer.close)
        self._cleanup.push_async_callback(saver.close)
        return Run(
            config,
            folder,
            self._state,
            stopper=self._stopper,
            recorder=self._recorder,
            saver=saver,
            rollout_writer=rollout_writer,
            profiler=Profiler(models.ranks, config.run.profile, folder.path.absolute() / "profiles"),
            validate=validate,
            export=export,
            rollout_buffer=rollout_buffer,
            callbacks=self._experiment.plugins.callbacks,
        )

    async def _export_model(self, policy: Policy, chat_format: ChatFormat) -> None:
        with self._folder.new_model() as folder:
            await policy.export(folder)
            if not (folder / "tokenizer_config.json").exists():  # a user's own backend need not write a tokenizer
                chat_format.tokenizer.pretrained.save_pretrained(folder)


def _keeping_env_state(validate: Validate, rollouts: RolloutCollector, state: RunState) -> Validate:
    """A resume does not repeat a validation that has ended, so what that did to an environment's state is saved too."""

    async def validate_and_keep(step: int) -> Metrics:
        metrics = await validate(step)
        await rollouts.copy_env_state()
        state.data = rollouts.state()
        return metrics

    return validate_and_keep


def _carrying_env_state(
    validate: Validate, envs: StatefulEnvs, batches: SupervisedBatches, state: RunState
) -> Validate:
    """Under SFT and DPO only validations play, so each step's state carries what the latest of them left."""
    batches.carried = {ENV_STATE: state.data.get(ENV_STATE, {})}

    async def validate_and_keep(step: int) -> Metrics:
        metrics = await validate(step)
        batches.carried = {ENV_STATE: await envs.current_state()}
        state.data = batches.state()
        return metrics

    return validate_and_keep


def _token_selection(config: Config) -> SelectTokens | None:
    if not isinstance(config.algorithm, JustGrpoConfig):
        return None
    block_size = required(Diffusion.of(config)).block_size
    return partial(keep_least_likely_tokens, block_size=block_size, fraction=config.algorithm.train_fraction)


def _check_chat_format(chat_format: ChatFormat, experiment: Experiment) -> None:
    """Refuse a template that fails the round trip of what this run is known to need."""
    env, data = experiment.env, experiment.data
    played = [data.played_validation] if data.played_validation else [data.train, data.validation]
    task_sets = [tasks for tasks in played if tasks]
    all_tasks = (tasks[index] for tasks in task_sets for index in range(len(tasks)))
    if chat_format.tool_problem and (env._offers_tools or any(task.tools for task in all_tasks)):
        chat_format.require_tools()
    if env._reads_final_answer:
        chat_format.require_reasoning()
    generation = experiment.config.generation
    if generation.thinking_budget:
        check_thinking_budget(chat_format, generation.thinking_budget, generation.max_new_tokens)
