"""Checks another optimizer than plain AdamW before anything starts. This imports torch, also in a dry run."""

import logging

import torch

from rlx.config.algorithms import PpoConfig
from rlx.config.layout import plan_layout
from rlx.config.schema import Config
from rlx.errors import UserError, first_line
from rlx.policy.optimizer_factory import OptimizerFactory
from rlx.policy.optimizer_trial import OptimizerTrial

log = logging.getLogger(__name__)


def check_optimizer(config: Config) -> None:
    """The ranks repeat the trial on their device, once their number is known."""
    optim, gpus = config.optim, config.cluster.gpus_per_node
    factory = OptimizerFactory.of(optim)
    only_matrices = bool(config.model.lora.rank) and not isinstance(config.algorithm, PpoConfig)
    if only_matrices or not factory.is_muon:  # otherwise AdamW takes them, for the parameters that Muon leaves
        for name in factory.unused_keys:
            log.warning("optim.%s has no effect with optim._target_=%s.", name, optim._target_)
    try:
        trial = OptimizerTrial(optim, torch.device("cpu"), only_matrices=only_matrices)
    except UserError as error:
        on_gpus = torch.cuda.is_available() if gpus is None else gpus > 0
        if not on_gpus or optim._target_.startswith("torch.optim."):
            raise
        log.warning("On the CPU, %s. It may need a GPU, so the ranks will try it again.", first_line(error).rstrip("."))
        return
    if _is_sharded(config):
        trial.check_sharded()
    if not trial.resumes_exactly():
        log.warning(
            "A resumed run will differ from an unbroken one: optim._target_=%s draws random numbers, or keeps "
            "something outside its `state` and `param_groups`.",
            optim._target_,
        )


def _is_sharded(config: Config) -> bool:
    policy, gpus = config.policy, config.cluster.gpus_per_node
    ranks = policy.workers or policy.ranks_per_batch if gpus is None else len(plan_layout(config, gpus).ranks)
    return ranks > 1 or policy.needs_process_group
