"""The nouns that the stages of a run exchange. All of them can cross a process boundary.

An array that may be `Stored` is so only in the driver of a run under Ray.
"""

import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from rlx.bulk import Stored, fetched, where_fetched
from rlx.routes import RouterStats, Routes

Message = dict[str, Any]
Tool = dict[str, Any]  # as OpenAI's chat completions describe one
ToolOrFunction = Tool | Callable[..., Any]
Row = dict[str, Any]
Metrics = dict[str, float]
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length"]
Outcome = Literal["scored", "filtered", "too_long", "failed", "skipped"]
Split = Literal["train", "validation"]

TURN_REWARDS = "turns/sum"  # the component of a reward that holds the sum of the rewards for single turns

T = TypeVar("T")


def required(value: T | None) -> T:
    """Return an optional field that an earlier stage has filled in."""
    assert value is not None
    return value


@dataclass(slots=True)
class Task:
    """A task is one problem for the model."""

    id: str
    env: str  # the name of the environment that plays it
    messages: list[Message]  # the prompt, with the system prompt and the template applied
    answer: str | None
    row: Row  # the data row as written
    origin: str  # where the row stands, such as "train.jsonl, line 7"
    # Internal, for supervised training: how the conversation goes on; for a pair, the chosen and the rejected way.
    _continuations: Sequence[list[Message]] = field(default=(), repr=False)
    # Internal: the environment's own name for it, such as a Gym agent's. In a mixture, `env` is the source's name.
    _env_name: str = field(default="", repr=False)
    tools: Sequence[Tool] = ()  # those that the row lists, for the model to see
    # Internal: where the row lists several references, all of them as text. Empty where `answer` is the only one.
    _references: Sequence[str] = field(default=(), repr=False)
    # Internal: its file or its data source, where a validation set has several, each with figures of its own.
    _benchmark: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Reward:
    """A reward says how an episode went."""

    value: float  # what the model is trained on
    components: Mapping[str, float] = field(default_factory=dict)  # logged as train/reward/NAME
    info: Mapping[str, Any] = field(default_factory=dict)  # what the grader saw; saved with the rollout

    @property
    def judged_value(self) -> float:
        """This is the value that says whether the answer was right: the reward without what single turns were given.

        Where that leaves 0 and no grader has checked an answer, the turns hold all the reward, and so they decide.
        """
        without_turns = self.value - self.components.get(TURN_REWARDS, 0.0)
        return without_turns if without_turns or "extracted" in self.info else self.value


@dataclass(frozen=True, slots=True)
class ToolCall:
    """This is one call of a tool that the model wrote."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: str) -> Message:
        """Return the message that answers this call."""
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply is one answer of the model, as text."""

    text: str  # all that it wrote
    finish_reason: FinishReason  # "length" if a limit cut it off
    content: str  # the text without its tool calls; it holds the reasoning only if that is in <think>
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""  # without the marks around it
    answer: str = ""  # the text without its reasoning and its tool calls
    generated_tokens: int = 0  # those that were sampled, the one that ended it included

    @property
    def message(self) -> Message:
        """This is the answer as a message, to append to a conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning if self.content == self.answer else "", "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


@dataclass(frozen=True, slots=True)
class Address:
    """An address says how a client of OpenAI or Anthropic reaches one episode. Any one of the three ways is enough."""

    base_url: str
    api_key: str
    model: str
    episode_url: str  # a base URL that holds the key, for clients whose API key cannot be set
    metadata: Mapping[str, str]  # for the request's `metadata`, where one client serves all episodes

    @property
    def anthropic_base_url(self) -> str:
        """This is the base URL without /v1, which Anthropic's clients add themselves."""
        return self.base_url.removesuffix("/v1")


@dataclass(frozen=True, slots=True)
class GroupMember:
    """This is an episode's position in its group, for graders outside rlx that compare a group's answers."""

    group_id: str  # random, since a grader may outlive the run and see the same task again
    group_size: int
    index: int
    attempt: int = 0


@dataclass(frozen=True, slots=True)
class Sampling:
    """These are the sampling parameters of a request."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    thinking_budget: int | None = None  # the conversation keeps to it, and not the engine
    return_kept_sets: bool = False  # which needs a `top_k`, to bound their size
    return_routes: bool = False  # the experts that each token was sent to, for router replay


@dataclass(frozen=True, slots=True)
class KeptSets:
    """For each of some sampled tokens, this holds the ids that top-k and top-p left for the sampler to draw from."""

    token_ids: Ints | Stored  # of all the sets, one after another
    sizes: Ints  # [sampled tokens]

    @classmethod
    def of(cls, sets: Sequence[Ints]) -> Self:
        return cls(np.concatenate(sets, dtype=np.int32), np.array(list(map(len, sets)), np.int32))

    @classmethod
    def concatenate(cls, parts: Sequence[Self | None]) -> Self | None:
        """Return the parts as one. Either all of them are None, and then so is the result, or none is."""
        if len(parts) == 1 or all(part is None for part in parts):
            return parts[0]
        present = [part for part in parts if part is not None]
        assert len(present) == len(parts)
        token_ids, sizes = zip(*((fetched(part.token_ids), part.sizes) for part in present), strict=True)
        return cls(np.concatenate(token_ids), np.concatenate(sizes))

    def __getitem__(self, tokens: slice | np.ndarray) -> Self:
        """Return the sets of these tokens, which are chosen as from an array."""
        return type(self)(where_fetched(_ids_of_sets, self.token_ids, self.sizes, tokens), self.sizes[tokens])

    def tolist(self) -> list[list[int]]:
        return [ids.tolist() for ids in np.split(fetched(self.token_ids), self.sizes.cumsum())[:-1]]


def _ids_of_sets(token_ids: Ints, all_sizes: Ints, tokens: slice | np.ndarray) -> Ints:
    sizes, ends = all_sizes[tokens], all_sizes.cumsum()[tokens]
    return token_ids[np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)]


@dataclass(frozen=True, slots=True)
class Request:
    """A request asks an engine for one answer."""

    prompt_ids: Ints
    sampling: Sampling
    seed: int
    episode: int | None = None  # its next request may begin with this one's tokens, until it is released
    urgent: bool = False  # the trainer waits for it, so it goes to the head of any queue
    known_routes: int = 0  # the episode has the routes of so many first tokens, which are never the whole prompt


@dataclass(frozen=True, slots=True)
class Completion:
    """A completion holds the tokens that an engine sampled for a request, the token that stopped it included."""

    token_ids: Ints
    logprobs: Floats  # under the distribution that each token was drawn from
    versions: Ints  # of the weights that drew each token, counted in steps
    finish_reason: FinishReason
    limit: int = 0  # the most tokens that it could have had; the conversation that asked for it fills this in
    kept_sets: KeptSets | None = None  # if the request asked for them
    # Where `token_ids` has the tokens that closed its reasoning at the budget. The other arrays have no rows for them.
    forced: range = range(0)
    # If the request asked for them: the routes from its `known_routes` on, up to the last token that the engine read.
    routed_experts: Routes | None = None

    def logprob_of_each_token(self) -> list[float]:
        """Return the log-probabilities with 0 for each forced token, which was certain."""
        logprobs = self.logprobs.tolist()
        return logprobs[: self.forced.start] + [0.0] * len(self.forced) + logprobs[self.forced.start :]


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """This holds sampled tokens in the context that they were sampled in."""

    token_ids: Ints
    loss_mask: NDArray[np.bool_]  # true on sampled tokens
    sampled: NDArray[np.bool_] | None = None  # all tokens of the model's turns, if `loss_mask` leaves some out
    scored_after: bool = False  # whether a marked token's score comes from reading it too, as a reward model's does
    # Under router replay, row i is the sampler's pass whose input was token i. The last row is always missing.
    routed_experts: Routes | Stored | None = None

    def answers(self) -> list[slice]:
        """Return where each turn's tokens lie, with any that were forced on it."""
        mask = self.loss_mask if self.sampled is None else self.sampled
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
        return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


class CompressedMessages(Sequence[Message]):
    """These are an episode's messages as a rollout worker sends them to the driver, which mostly just saves them.

    As Python objects, the text of a long conversation would take more memory than its tokens.
    """

    def __init__(self, messages: Sequence[Message]) -> None:
        self._length = len(messages)
        self._compressed = zlib.compress(pickle.dumps(list(messages)), level=1)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Message]:
        return iter(pickle.loads(zlib.decompress(self._compressed)))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def first_answer(messages: Sequence[Message], turns: int) -> int:
    """Return the index of the model's first turn. A prompt may hold worked examples."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return answers[-min(turns, len(answers))]


@dataclass(frozen=True, slots=True)
class Episode:
    """An episode is what the model did on a task, before it is scored. Each branch of its history is a sequence."""

    sequences: list[TokenSequence]
    logprobs: Floats  # [sampled tokens], through the sequences in order
    versions: Ints  # each version of the weights that sampled any of its tokens
    messages: Sequence[Message]
    turns: int
    finish_reason: FinishReason
    _: KW_ONLY
    # For graders, and so absent from the graded episodes in a rollout buffer of the first release.
    completion: str = ""  # the last answer as it was written, with any opening of its reasoning that the prompt held
    prompt_messages: int | None = None  # how many of the messages come before the model's first answer
    # For each turn, the tokens that it sampled and its limit. Empty in a rollout buffer of the first release.
    turn_lengths: Sequence[Sequence[int]] = ()
    kept_sets: KeptSets | None = None  # for each sampled token, in training with top-p or top-k
    thinking_budget_hit: bool | None = None  # whether the budget closed any turn's reasoning; None without a budget
    turn_rewards: Sequence[float] = ()  # in the order of the requests; empty unless the environment rewarded a turn
    # For each turn through the sequences in order, its place among the requests. Branches may alternate.
    turn_order: Sequence[int] = ()

    @property
    def generated_tokens(self) -> int:
        return len(self.logprobs)

    @property
    def first_answer(self) -> int:
        return self.prompt_messages or first_answer(self.messages, self.turns)

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    def scored(self, reward: Reward) -> "Trajectory":
        return Trajectory(**{entry.name: getattr(self, entry.name) for entry in fields(Episode)}, reward=reward)


@dataclass(frozen=True, slots=True)
class Trajectory(Episode):
    """A trajectory is an episode with its reward."""

    reward: Reward


@dataclass(frozen=True, slots=True)
class Group:
    """A group holds the episodes of one task in one epoch, whose rewards are compared with each other."""

    task: Task
    epoch: int
    outcome: Outcome
    trajectories: list[Trajectory] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # the cause, for each episode that failed
    skip_reason: str = ""
    discarded_tokens: int = 0  # sampled in a group that was then skipped

    @property
    def id(self) -> str:
        return f"{self.task.id}@{self.epoch}"


@dataclass(frozen=True, slots=True)
class ScoredGroup:
    """This is a group as the user's code sees it. Each list has an entry for each episode."""

    task: Task
    rewards: list[float]
    components: list[dict[str, float]]  # the named parts of each reward
    lengths: list[int]  # the sampled tokens, over all turns

    @classmethod
    def of(cls, task: Task, trajectories: Sequence[Trajectory]) -> Self:
        return cls(
            task,
            rewards=[trajectory.reward.value for trajectory in trajectories],
            components=[dict(trajectory.reward.components) for trajectory in trajectories],
            lengths=[trajectory.generated_tokens for trajectory in trajectories],
        )


@dataclass(frozen=True, slots=True)
class TaskOutcome:
    """This says what became of a row of supervised data in one epoch."""

    task: Task
    epoch: int
    outcome: Literal["trained", "too_long"]


@dataclass(slots=True)
class ScoredEpisode:
    """This is a trajectory with the reward and the advantage that the algorithm gives it."""

    group: Group
    trajectory: Trajectory
    shaped_reward: float  # after rescaling and the length penalty
    advantage: float = 0.0  # the mean over its tokens, where they differ
    excluded: bool = False  # from its group's baseline and from the loss, by algorithm.mask_truncated
    sampler_gap: float | None = None  # measured only under algorithm.seq_logprob_error_threshold
    dropped: bool = False  # from the loss, for that gap; its reward has counted in its group's baseline
    turn_advantages: Sequence[float] = ()  # in the order of the requests; empty unless its group has turn rewards


@dataclass(frozen=True, slots=True)
class StepResult:
    """This is what a step leaves to be recorded."""

    metrics: Metrics
    episodes: Sequence[ScoredEpisode] = ()  # those of an RL step, which are saved as its rollouts

    def with_metrics(self, metrics: Metrics) -> "StepResult":
        return replace(self, metrics=self.metrics | metrics)


@dataclass(frozen=True, slots=True)
class TrainingSample:
    """A training sample is an episode, a demonstration or a preference pair, as a loss sees it.

    A policy reads `sequences`, `top_k_ids` and `kept_sets`, and a loss the rest. Each array has a row for each trained
    token, through the sequences in order, and is None where the algorithm has no use for it.
    """

    sequences: list[TokenSequence]
    advantages: Floats | None = None
    sampler_logprobs: Floats | None = None
    old_logprobs: Floats | None = None  # None while the weights are still those at the start of the step
    reference_logprobs: Floats | None = None
    returns: Floats | None = None
    old_values: Floats | None = None
    top_k_ids: Ints | Stored | None = None  # a teacher's, [trained tokens, k]; each token then has 1 + k scores
    teacher_logprobs: Floats | Stored | None = None  # of `top_k_ids` if there are any, and else of the sampled tokens
    episode_tokens: int | None = None  # if this is a piece of an episode, the trained tokens of the whole
    chosen_tokens: int | None = None  # in a pair, so many trained tokens are the chosen answer's, and come first
    # Whether the weights at the start of the step sampled all its tokens. Not some of them: a token's log-probability
    # also depends on the cache of those before it.
    on_policy: bool = False
    # With these, the sampler's, the old and the current log-probabilities are each over a token's kept set.
    kept_sets: KeptSets | None = None
    old_full_logprobs: Floats | None = None  # the old ones over the whole vocabulary, if there are kept sets

    @property
    def trained_tokens(self) -> int:
        return sum(int(np.count_nonzero(sequence.loss_mask)) for sequence in self.sequences)

    def tokens_only(self) -> "TrainingSample":
        """Return the sample without its columns, and without the routes, which only the policy replays."""
        return TrainingSample([replace(sequence, routed_experts=None) for sequence in self.sequences])

    def as_sampled(self) -> "TrainingSample":
        """Return the sample with only what is needed to score its tokens under the distribution that drew them."""
        return TrainingSample(self.sequences, kept_sets=self.kept_sets)

    def columns(self, tokens: slice | NDArray[np.intp]) -> dict[str, Any]:
        """Return the fields that have a row for each trained token, at these tokens."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(TrainingSample)}
        column_types = (np.ndarray, Stored, KeptSets)
        return {name: value[tokens] for name, value in values.items() if isinstance(value, column_types)}


@dataclass(frozen=True, slots=True)
class MicroBatching:
    """This says how a policy splits a batch into forward passes. It decides the memory, and not the result."""

    tokens: int  # to aim at in one forward pass
    limit: int  # how far a pass may exceed that, where a cut would have a long prefix computed twice
    recompute: bool = False  # whether each layer is computed again in the backward pass
    recompute_above: int | None = None  # it is also recomputed in a batch with a sample of more tokens than this


@dataclass(frozen=True, slots=True)
class Batch:
    """A batch is what a policy scores or trains on in one call."""

    samples: list[TrainingSample]
    temperature: float = 1.0
    seed: int = 0  # of any noise that scoring adds
    top_k: int = 0  # if k, the k most probable tokens at each trained position are scored, and not the token there
    micro_batching: MicroBatching | None = None  # None is the default of the policy's backend
    vocabulary_size: int | None = None  # if given, the softmax is over the ids below it
    entropy: bool = False  # whether the loss is also given the entropy at each trained position
    sequences_in_step: int = 0  # with trained tokens, on all ranks; the balancing loss is a mean over them
    # Where samples have `top_k_ids`, a rank answers with what this makes of their scores, [trained tokens, 1 + k].
    reduce_scores: Callable[[Floats, TrainingSample], Floats] | None = None


@dataclass(frozen=True, slots=True)
class Scores:
    """Scores are a policy's outputs for a batch: log-probabilities, or the values of a scalar head."""

    values: list[Floats]  # for each sample, [trained tokens]; under `Batch.top_k`, of the most probable tokens
    tokens_computed: int
    sums: Metrics = field(default_factory=dict)  # the statistics that the loss reports, added up over micro-batches
    top_k_ids: list[Ints | Stored] | None = None  # under `Batch.top_k`, [trained tokens, k] for each sample
    kept_logprobs: list[Floats] | None = None  # of the trained tokens over their kept sets, if the samples have any
    router_stats: RouterStats | None = None  # of a mixture of experts, in training and under router replay
    top_k_logprobs: list[Floats | Stored] | None = None  # of `top_k_ids`

    def map_arrays(self, function: Callable[[list[Any]], list[Any]]) -> "Scores":
        """Apply the function to each field that has an array for each sample."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(Scores)}
        changed: dict[str, Any] = {name: function(value) for name, value in values.items() if isinstance(value, list)}
        return replace(self, **changed)
