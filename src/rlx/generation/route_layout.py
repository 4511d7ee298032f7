"""The shape of a model's routes, and their translation from the form in which vLLM and SGLang report them."""

from dataclasses import dataclass

import numpy as np

from rlx.errors import UserError
from rlx.routes import Routes, route_dtype


@dataclass(frozen=True)
class RouteLayout:
    """This says which layers of a model have experts, and how many."""

    layers: int  # all of the decoder's
    expert_layers: tuple[int, ...]  # the numbers of those with experts
    experts: int
    experts_per_token: int

    def from_all_layers(self, reported: np.ndarray, engine: str) -> Routes:
        """Return the routes in an engine's report, which has a place for every layer and may be flat."""
        shape = (self.layers, self.experts_per_token)
        is_flat = reported.ndim == 1 and reported.size % (self.layers * self.experts_per_token) == 0
        if not is_flat and reported.shape[1:] != shape:
            raise bad_report(engine, f"an array of shape {reported.shape}, and each token needs one of {shape}")
        routes = reported.reshape(-1, *shape)[:, self.expert_layers]
        # A kernel that chooses the experts itself may leave the engine's buffer at its zeros.
        has_repeats = self.experts_per_token > 1 and (routes[..., 0] == routes[..., 1]).any()
        if has_repeats or routes.min(initial=0) < 0 or routes.max(initial=0) >= self.experts:
            raise bad_report(engine, f"routes that are not {self.experts_per_token} of the {self.experts} experts")
        return np.ascontiguousarray(routes, route_dtype(self.experts, self.experts_per_token))


def bad_report(engine: str, what: str) -> UserError:
    return UserError(
        f"policy.router_replay needs the experts of every token, and generation={engine} reported {what}. Use the "
        f"version that `make {engine}` builds, and choose a kernel for experts that reports them, such as triton, in "
        f"generation.engine_args.{engine}. Or remove the key."
    )
