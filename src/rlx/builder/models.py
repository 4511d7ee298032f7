"""Which models an algorithm needs beside its policy, and how they are started and restored."""

from dataclasses import dataclass, field

from rlx.artifacts.checkpoints import POLICY
from rlx.builder.ranks import GpuMemory, ModelStarter
from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.algorithms import DpoConfig, GrpoConfig, PpoConfig, RmConfig, TeacherConfig
from rlx.config.policies import ModelKind
from rlx.config.schema import Config
from rlx.errors import UserError
from rlx.models import download, pretrained
from rlx.policy.client import PolicyClient
from rlx.policy.vocabulary import checked_vocabulary_size
from rlx.policy.worker_group import WorkerGroup
from rlx.trainers.critic import Critic
from rlx.trainers.teachers import Teacher, Teachers

CRITIC = "critic"  # its folder in a checkpoint


@dataclass
class Models:
    """These are the running models that a learner works with. An evaluation has none."""

    ranks: WorkerGroup
    gpu_memory: GpuMemory | None
    trained: dict[str, PolicyClient] = field(default_factory=dict)  # by their folders in a checkpoint
    frozen: list[PolicyClient] = field(default_factory=list)
    reference: PolicyClient | None = None
    teachers: Teachers | None = None
    critic: Critic | None = None

    @property
    def policy(self) -> PolicyClient | None:
        return self.trained.get(POLICY)


async def start_models(config: Config, starter: ModelStarter, tokenizer: ModelTokenizer) -> Models:
    algorithm = config.algorithm
    if not algorithm.trains:
        return Models(starter.ranks, starter.gpu_memory)
    trained: dict[str, PolicyClient] = {}
    frozen: list[PolicyClient] = []

    teachers = None
    if isinstance(algorithm, TeacherConfig) and algorithm.teacher_names:
        by_name, teacher_models = await _start_teachers(config, algorithm, starter, tokenizer)
        teachers = Teachers(algorithm, by_name, tokenizer.vocabulary_size, config.generation.temperature)
        frozen += teacher_models

    critic = None
    if isinstance(algorithm, PpoConfig):
        model, vocabulary_size = config.model, tokenizer.vocabulary_size
        if algorithm.critic:
            model = config.model.auxiliary(algorithm.critic)
            vocabulary_size = checked_vocabulary_size("algorithm.critic", model, tokenizer)
        trained[CRITIC] = await starter.start("critic", model, "scalar", trained=True)
        critic = Critic(algorithm, trained[CRITIC], vocabulary_size)

    kind = policy_kind(config)
    trained[POLICY] = await starter.start("policy", config.model, kind, trained=True)

    reference = None
    if isinstance(algorithm, DpoConfig) or (isinstance(algorithm, GrpoConfig) and algorithm.kl_coef):
        reference = await starter.start("reference", config.model, kind, trained=False)
        frozen.append(reference)

    return Models(starter.ranks, starter.gpu_memory, trained, frozen, reference, teachers, critic)


def policy_kind(config: Config) -> ModelKind:
    if isinstance(config.algorithm, RmConfig):
        return "scalar"
    return "masked" if config.model.masked else "causal"


async def _start_teachers(
    config: Config, algorithm: TeacherConfig, starter: ModelStarter, tokenizer: ModelTokenizer
) -> tuple[dict[str, Teacher], list[PolicyClient]]:
    """All teachers are checked before the first one is loaded."""
    models = {name: config.model.auxiliary(name) for name in algorithm.teacher_names}
    sizes = {name: checked_vocabulary_size("algorithm.teacher", model, tokenizer) for name, model in models.items()}
    for name, model in models.items():
        if (limit := pretrained.context_length(model, pretrained.load_config(model))) < tokenizer.max_seq_len:
            raise UserError(f"The teacher {name} reads {limit} tokens at most. Set model.max_seq_len={limit}.")
    clients = {
        name: await starter.start(f"teacher {download.hub_id(name)}", model, "causal", trained=False)
        for name, model in models.items()
    }
    return {name: Teacher(clients[name], sizes[name]) for name in models}, list(clients.values())
