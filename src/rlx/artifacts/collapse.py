"""Tells from a run's metrics whether it has collapsed: whether training has broken the model.

A falling training reward is not enough, since a curriculum lowers it on purpose. Either the validation must fall by
more than its noise, or the answers must change in a way that harder tasks do not explain.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist, fmean, median, pvariance

from rlx.artifacts.comparison.prompts import prompt_key
from rlx.artifacts.rollouts import Rollouts
from rlx.records import Metrics

# What is left of the best reward, as a share of the way from the lowest reward up to it.
_GOOD, _RECOVERED, _VALIDATION_FALLEN, _TRAINING_FALLEN, _GONE = 0.75, 2 / 3, 0.5, 0.25, 0.1
_STEPS_IN_A_ROW = 3
_BASELINE_STEPS = 10  # are averaged for the best training figure
_SUDDEN_STEPS = 10
_FALSE_ALARM_RATE = 1e-3  # of comparing all of a run's validations with each other
_CONFIRMING_ERRORS = 2.5  # standard errors by which a validation must fall to confirm other signs
_ROLLOUTS_FOR_LOWEST_REWARD = 256


@dataclass(frozen=True)
class Collapse:
    """This says when a run collapsed, and what shows it."""

    step: int  # the first whose metrics show it
    last_good_step: int  # the latest whose weights are known to be sound; 0 is the starting model
    evidence: tuple[str, ...]
    healthy_steps: tuple[Metrics, ...]  # the metrics of the last few before it
    is_sudden: bool


class CollapseDetector:
    """This follows a run's metrics row by row. A resumed run gives it the earlier rows first."""

    def __init__(self, rollouts: Rollouts, rows: Iterable[Metrics] = ()) -> None:
        self._collapse: Collapse | None = None
        self._by_reward: _RewardBesideLoss | None = None
        self._rollouts = rollouts
        self._first_step: Metrics = {}
        self._recent: deque[Metrics] = deque(maxlen=_BASELINE_STEPS)
        self._best: Sequence[Metrics] = ()  # the consecutive steps with the best mean of the training figure
        self._good: Sequence[Metrics] = ()  # the steps up to the latest that came near it
        self._fallen_steps = 0  # in a row, up to now
        self._is_fall_harmless = False  # a validation has held up during these steps
        self._validations = 0
        self._best_validation: Metrics = {}
        self._good_validation: Metrics = {}
        self._before_good_validation: Sequence[Metrics] = ()
        self._latest_validation: Metrics = {}
        self._fallen_validations: deque[Metrics] = deque(maxlen=_STEPS_IN_A_ROW)
        self._validation_errors = 0.0  # how far those are below the best, in standard errors
        self._validation_collapsed = False
        for row in rows:
            self.add(row)

    @property
    def collapse(self) -> Collapse | None:
        """This is None again once the run has recovered. If both losses and reward show it, the earlier holds."""
        found = [each for each in (self._collapse, self._by_reward and self._by_reward.collapse) if each]
        if len(found) < 2:
            return next(iter(found), None)
        first, second = sorted(found, key=lambda each: each.last_good_step)
        return replace(first, step=min(first.step, second.step), evidence=(*first.evidence, *second.evidence))

    def add(self, row: Metrics) -> None:
        self._follow(row)
        if "val/loss" in row and "val/reward" in row:
            self._by_reward = self._by_reward or _RewardBesideLoss(self._rollouts)
            self._by_reward._follow(row)
        elif "val/loss" in row:  # a resume may have turned validation.by_reward off
            self._by_reward = None

    def _follow(self, row: Metrics) -> None:
        if row["step"]:
            if "train/reward" not in row and "train/loss" not in row:  # an evaluation's row
                return
            self._first_step = self._first_step or row
            self._add_training(row)
        if self._validation_metric(row) in row:
            self._add_validation(row)
        self._is_fall_harmless = bool(self._fallen_steps) and (self._is_fall_harmless or self._validation_holds())
        if self._collapse and self._has_recovered():
            self._collapse = None
        if self._validation_collapsed or self._training_collapsed() or self._collapse:
            self._collapse = self._described()

    @property
    def is_in_doubt(self) -> bool:
        """The training figure has fallen, and the next steps or the next validation will tell why."""
        if not self._is_falling:
            return False
        return bool(self._latest_validation) or (self._fallen_steps < _STEPS_IN_A_ROW and self._looks_broken())

    @property
    def step_to_keep(self) -> int | None:
        """While the run is or may be collapsing, the newest checkpoint up to this step must not be pruned."""
        if self.collapse:
            return self.collapse.last_good_step
        return self._last_good_step() if self.is_in_doubt and self._looks_broken() else None

    def diverged(self, evidence: str) -> Collapse | None:
        """Return the collapse of a run that has stopped on a number that is not finite, unless it never trained."""
        if self.collapse or not self._recent:
            return self.collapse
        if self._is_falling:
            collapse = self._described()
            return replace(collapse, evidence=(*collapse.evidence, evidence))
        last = self._recent[-1]
        return Collapse(int(last["step"]) + 1, _weights_behind(last), (evidence,), tuple(self._recent), is_sudden=True)

    # The training figure is the reward, or the loss of a run that samples nothing.

    @property
    def _is_supervised(self) -> bool:
        return bool(self._recent) and "train/reward" not in self._recent[-1]

    @property
    def _is_falling(self) -> bool:
        return bool(self._fallen_steps) and not self._is_fall_harmless

    @property
    def _training_metric(self) -> str:
        return "train/loss" if self._is_supervised else "train/reward"

    def _add_training(self, row: Metrics) -> None:
        self._recent.append(row)
        name = self._training_metric
        best = _mean(self._best or [row], name)
        if self._is_supervised:
            # A broken model still gets a batch of pairs right now and then.
            last_steps = list(self._recent)[-_STEPS_IN_A_ROW:] if self._fallen_steps else [row]
            has_fallen = _has_blown_up(max(row[name], median(each[name] for each in last_steps)), best)
            is_good = not has_fallen and _is_near(row[name], best)
            is_better = _mean(self._recent, name) < best
        else:
            left = self._share_left(row[name], best)
            has_fallen, is_good = left <= _TRAINING_FALLEN, left >= _GOOD
            is_better = _mean(self._recent, name) > best
        self._fallen_steps = self._fallen_steps + 1 if has_fallen else 0
        if is_good or not self._good:
            self._good = tuple(self._recent)
        # The mean of the first few steps is noisy, so a longer one replaces it unless the run is falling.
        if is_better or (len(self._best) < _BASELINE_STEPS and not has_fallen and not self._collapse):
            self._best = tuple(self._recent)

    def _training_collapsed(self) -> bool:
        if self._is_supervised:
            return self._validation_has_fallen() or (self._is_falling and self._loss_stays_up())
        if not self._is_falling or self._fallen_steps < _STEPS_IN_A_ROW:
            return False
        return bool(self._changes_of_the_model() or (self._changes_of_the_answers() and self._validation_is_gone()))

    def _loss_stays_up(self) -> bool:
        """Harder rows can double a loss too, so a run that validates waits for that, unless the loss is far up."""
        if median(row["train/loss"] for row in self._fallen_rows()) >= _mean(self._best, "train/loss") + 3:
            return self._fallen_steps >= _STEPS_IN_A_ROW
        return self._fallen_steps >= 2 * _STEPS_IN_A_ROW and "val/loss" not in self._latest_validation

    def _looks_broken(self) -> bool:
        return self._is_supervised or bool(self._changes_of_the_model() or self._changes_of_the_answers())

    def _fallen_rows(self) -> list[Metrics]:
        return list(self._recent)[-max(min(self._fallen_steps, _STEPS_IN_A_ROW), 1) :]

    def _before_and_now(self, name: str) -> tuple[float, float]:
        return _mean(self._good[-_STEPS_IN_A_ROW:], name), _mean(self._fallen_rows(), name)

    def _changes_of_the_model(self) -> list[str]:
        """Describe the changes that harder tasks would not bring about."""
        changes = []
        before, now = self._before_and_now("train/entropy")
        calm = min(before, _mean(self._best, "train/entropy"))  # it often rises before the reward falls
        best = _mean(self._best, "train/reward")
        is_reward_gone = self._share_left(_mean(self._fallen_rows(), "train/reward"), best) <= _GONE
        if now >= max(2 * calm, calm + 1):
            changes.append(f"entropy rose from {calm:.2f} to {now:.2f}")
        elif now < before / 4 and is_reward_gone and self._steps_since_good() <= _SUDDEN_STEPS:
            changes.append(f"entropy fell from {before:.2f} to {now:.2f}")
        before, now = _mean(self._best, "train/logprob_error"), _mean(self._fallen_rows(), "train/logprob_error")
        if now > max(0.1, 5 * before):
            changes.append(f"the sampler gap rose from {before:.2g} to {now:.2g}")
        return changes

    def _changes_of_the_answers(self) -> list[str]:
        """Describe the changes that a broken model shows, but other tasks might cause too."""
        changes = []
        before, now = self._before_and_now("train/truncated")
        if now >= before + 0.4:
            changes.append(f"truncated answers rose from {before:.0%} to {now:.0%}")
        before, now = self._before_and_now("train/length")
        if now < before / 4:
            changes.append(f"answers shrank from {before:.0f} to {now:.0f} tokens")
        return changes

    def _steps_since_good(self) -> int:
        return int(self._recent[-1]["step"] - self._good[-1]["step"])

    def _validation_metric(self, row: Metrics) -> str:
        return "val/loss" if "val/loss" in row else "val/reward"

    def _add_validation(self, row: Metrics) -> None:
        name = self._validation_metric(row)
        self._validations += 1
        self._latest_validation = row
        if name not in self._best_validation:
            self._best_validation = row
        best = self._best_validation[name]
        if name == "val/loss":  # which overfitting raises too, so it only ever confirms the training loss
            is_better, is_good = row[name] <= best, _is_near(row[name], best)
        else:
            left = self._share_left(row[name], best)
            is_better, is_good = row[name] >= best, left >= _GOOD
            if left > _VALIDATION_FALLEN:
                self._fallen_validations.clear()
                self._validation_collapsed &= left < _RECOVERED
            elif not self._validation_collapsed:
                is_better = is_good = not self._weigh_fallen_validation(row)
        if is_better:
            self._best_validation = row
        if is_good:
            self._good_validation, self._before_good_validation = row, tuple(self._recent)

    def _weigh_fallen_validation(self, row: Metrics) -> bool:
        """Decide whether the fall exceeds the noise. Return False if a resume has changed the validation's prompts."""
        self._fallen_validations.append(row)
        (best, best_prompts), (now, prompts) = self._saved(self._best_validation), self._saved(row)
        if not best or not now:  # the rollouts were deleted, and with them the measure of the noise
            return True
        if len(best_prompts & prompts) < max(len(best_prompts), len(prompts)) / 2:
            self._fallen_validations.clear()
            return False
        fall = self._best_validation["val/reward"] - _mean(self._fallen_validations, "val/reward")
        variance = pvariance([*best, *now])
        error = math.sqrt(variance * (1 / len(best) + 1 / (len(now) * len(self._fallen_validations))))
        comparisons = math.comb(self._validations, 2)  # the best of many validations is partly luck
        self._validation_errors = fall / error if error else 0.0
        self._validation_collapsed = self._validation_errors > NormalDist().inv_cdf(1 - _FALSE_ALARM_RATE / comparisons)
        return True

    def _saved(self, validation: Metrics) -> tuple[list[float], set[bytes]]:
        """Return the mean reward of each task of a validation, and the keys of its prompts."""
        rewards, prompts = defaultdict(list), set()
        for line in self._rollouts.lines(int(validation["step"]), validation=True):
            rewards[line["task_id"]].append(line["reward"])
            prompts.add(prompt_key(line))
        return list(map(fmean, rewards.values())), prompts

    def _validation_since_the_fall(self) -> tuple[str, float, float] | None:
        """Return the metric, the best value and the latest, if that was measured while the training figure is down."""
        latest = self._latest_validation
        if not latest or latest["step"] <= self._recent[-1]["step"] - self._fallen_steps:
            return None
        name = self._validation_metric(latest)
        return name, self._best_validation[name], latest[name]

    def _validation_holds(self) -> bool:
        if not (figures := self._validation_since_the_fall()):
            return False
        name, best, latest = figures
        if name == "val/loss":
            return _is_near(latest, best)
        return best > self._lowest_reward and self._share_left(latest, best) >= _RECOVERED

    def _validation_has_fallen(self) -> bool:
        if not (figures := self._validation_since_the_fall()):
            return False
        name, best, latest = figures
        return _has_blown_up(latest, best) if name == "val/loss" else bool(self._fallen_validations)

    def _validation_is_gone(self) -> bool:
        if not self._validation_has_fallen() or self._validation_errors < _CONFIRMING_ERRORS:
            return False
        return self._share_left(self._latest_validation["val/reward"], self._best_validation["val/reward"]) <= _GONE

    def _has_recovered(self) -> bool:
        assert self._collapse
        if self._validation_collapsed:
            return False
        name, last_steps = self._training_metric, list(self._recent)[-_STEPS_IN_A_ROW:]
        if self._fallen_steps:
            return self._validation_holds()
        now, best = _mean(last_steps, name), _mean(self._best, name)
        if self._is_supervised:
            return self._good_validation.get("step") == self._recent[-1]["step"] or _is_near(now, best)
        return self._share_left(now, best) >= _RECOVERED or self._latest_validation_is_back()

    def _latest_validation_is_back(self) -> bool:
        latest, best = self._latest_validation, self._best_validation.get("val/reward", -math.inf)
        if latest.get("step") != self._recent[-1]["step"] or best <= self._lowest_reward:
            return False
        return self._share_left(latest["val/reward"], best) >= _RECOVERED

    def _last_good_step(self) -> int:
        by_validation = int(self._good_validation.get("step", 0))
        if self._good_validation.get("val/reward", math.inf) <= self._lowest_reward:  # it had nothing to lose
            by_validation = 0
        if not self._is_falling:
            return by_validation
        by_training = _weights_behind(self._good[-1])
        if self._fallen_validations and self._fallen_validations[0]["step"] <= by_training:
            return by_validation
        return max(by_validation, by_training)

    def _described(self) -> Collapse:
        """Return the present collapse. What was first said of it stays, and a later validation adds to that."""
        evidence = []
        if self._validation_collapsed or self._validation_has_fallen():
            best, latest = self._best_validation, self._latest_validation
            name = self._validation_metric(latest)
            evidence.append(
                f"{name} {'rose' if name == 'val/loss' else 'fell'} from {best[name]:.3f} at step {best['step']} "
                f"to {latest[name]:.3f} at step {latest['step']}"
            )
        if self._collapse:
            has_validation = self._collapse.evidence[0].startswith("val/")
            return (
                self._collapse
                if has_validation
                else replace(self._collapse, evidence=(*evidence, *self._collapse.evidence))
            )

        last_good_step = self._last_good_step()
        if self._is_falling:
            name = self._training_metric
            before, now = _mean(self._best, name), _mean(self._fallen_rows(), name)
            evidence.append(f"{name} {'rose' if self._is_supervised else 'fell'} from {before:.3f} to {now:.3f}")
            if not self._is_supervised:
                evidence += [*self._changes_of_the_model(), *self._changes_of_the_answers()]
        if self._is_falling and last_good_step >= _weights_behind(self._good[-1]):
            step = max(int(self._good[-1]["step"]), last_good_step) + 1
            is_sudden = self._steps_since_good() - self._fallen_steps < _SUDDEN_STEPS
            return Collapse(step, last_good_step, tuple(evidence), tuple(self._good), is_sudden)
        step = int((self._fallen_validations or [self._latest_validation])[0]["step"])
        return Collapse(step, last_good_step, tuple(evidence), tuple(self._before_good_validation), is_sudden=False)

    def _share_left(self, reward: float, best: float) -> float:
        """Return how much of the best reward is left. A run that never had any has lost none."""
        if reward >= best or best <= self._lowest_reward:
            return 1.0
        return (reward - self._lowest_reward) / (best - self._lowest_reward)

    @cached_property
    def _lowest_reward(self) -> float:
        """This is what a broken model would earn: 0, or less if the first step or validation has a negative reward."""
        first = [self._rollouts.lines(0, validation=True)]
        if "train/reward_min" not in self._first_step:  # a run that began without this metric saved all its rollouts
            first.append(self._rollouts.lines(1))
        lines = (line for saved in first for line in itertools.islice(saved, _ROLLOUTS_FOR_LOWEST_REWARD))
        return min([0.0, self._first_step.get("train/reward_min", 0.0), *(line["reward"] for line in lines)])


class _RewardBesideLoss(CollapseDetector):
    """This follows val/reward in a run that has val/loss too. Under DPO, the losses can fall as a model breaks."""

    def _validation_metric(self, row: Metrics) -> str:
        return "val/reward"

    def _add_training(self, row: Metrics) -> None:
        self._recent.append(row)

    def _has_recovered(self) -> bool:
        return not self._validation_collapsed


def checkpoint_to_keep(rows: Iterable[Metrics], rollouts: Rollouts, checkpoints: Sequence[int]) -> list[int]:
    """Return the last good one of these checkpoints if the run is collapsing, and otherwise none."""
    step = CollapseDetector(rollouts, rows).step_to_keep
    return [] if step is None else [saved for saved in checkpoints if saved <= step][-1:]


def _weights_behind(row: Metrics) -> int:
    """Return the step whose weights this step's training figures describe. They come before its own update."""
    return max(int(row["step"] - 1 - row.get("train/staleness_max", 0)), 0)


def _has_blown_up(loss: float, best: float) -> bool:
    return not loss < max(2 * best, best + 1)  # which also holds if it is NaN


def _is_near(loss: float, best: float) -> bool:
    return loss <= 1.25 * best + 0.25


def _mean(rows: Iterable[Metrics], name: str) -> float:
    return fmean([row[name] for row in rows if name in row] or [0.0])
