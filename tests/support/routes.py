"""The routes of a model, by transformers alone."""

import numpy as np
import torch


def plain_routes(model, token_ids):
    """[tokens, layers with experts, experts for each token], in rising order of the experts."""
    chosen = []

    def note(_, inputs):
        [ids] = [each for each in inputs if torch.is_tensor(each) and not each.is_floating_point()]
        chosen.append(ids.reshape(len(token_ids), -1))

    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [module.register_forward_pre_hook(note) for module in experts]
    with torch.no_grad():
        model(torch.tensor(np.asarray(token_ids), dtype=torch.int64)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(chosen, 1).numpy())


def differing_share(routes, expected):
    """Of all pairs of a token and a layer. Rounding may decide a near tie, so a few may differ."""
    assert routes.shape == expected.shape
    return (np.sort(routes) != expected).any(-1).mean()
