"""The class that runs each kind of model."""

from rlx.config.policies import ModelKind
from rlx.models.base import Model
from rlx.models.causal_lm import CausalLM
from rlx.models.masked_lm import MaskedLM
from rlx.models.scalar_lm import ScalarLM

MODEL_CLASSES: dict[ModelKind, type[Model]] = {"causal": CausalLM, "scalar": ScalarLM, "masked": MaskedLM}
