"""Any optimizer gives, under any layout, the update that it gives in one plain process."""

from pathlib import Path

import pytest
import torch
from hydra.utils import get_object

from rlx.config.sections import OptimConfig
from rlx.errors import UserError
from rlx.policy.offload import HostMemory
from rlx.policy.optimizer_factory import OptimizerFactory
from tests.support.configs import checked
from tests.support.models import load_plain, relative_error
from tests.support.policies import World, decay_groups, group, plain_backward
from tests.support.runs import assert_same_run, metrics

pytestmark = pytest.mark.xdist_group("optimizers")

OWN = "tests.support.optimizers"
LR = 0.02
# The path, the keys of optim, and the optimizer's own arguments.
OPTIMIZERS = {
    "sgd": ("torch.optim.SGD", {"weight_decay": 0.1}, {"momentum": 0.9, "nesterov": True}),
    "rmsprop": ("torch.optim.RMSprop", {"eps": 1e-3}, {"centered": True}),
    "adafactor": ("torch.optim.Adafactor", {"weight_decay": 0.1}, {}),
    "muon": ("torch.optim.Muon", {"eps": 1e-3}, {"momentum": 0.8}),
    "lamb": (f"{OWN}.Lamb", {"weight_decay": 0.1}, {}),
    "amsgrad": ("torch.optim.AdamW", {"eps": 1e-3, "weight_decay": 0.1}, {"amsgrad": True}),
    **{name: (f"torch.optim.{name}", {"eps": 1e-3}, {}) for name in ("Adadelta", "Adagrad", "Adam", "Adamax")},
    **{name: (f"torch.optim.{name}", {"eps": 1e-3}, {}) for name in ("NAdam", "RAdam")},
    **{name: (f"torch.optim.{name}", {}, {}) for name in ("ASGD", "Rprop")},
}
LAYOUTS = {
    "one": (1, {}),
    "dp2": (2, {}),
    "tp2": (2, {"tensor_parallel": 2}),
    "offload": (2, {"cpu_offload": True}),
    "dp2-tp2": (4, {"tensor_parallel": 2}),
    "hsdp": (4, {"shard_size": 2}),
    "automodel": (2, {"backend": "automodel"}),
}
BATCHES = [group([1, 5, 6 + n], [[7, 8, 9 + n, 2], [10, 11], [12 + n, 4, 20]]) for n in range(3)]


@pytest.fixture
def start(worlds):
    def policy(name, layout, folder, device="cpu"):
        (ranks, settings), (path, keys, arguments) = LAYOUTS[layout], OPTIMIZERS.get(name, (name, {}, {}))
        if (key := (ranks, device, settings.get("backend"))) not in worlds:
            worlds[key] = World(ranks, device)
        optim = OptimConfig(path, arguments, **{"lr": LR, "beta1": None, "beta2": None, "eps": None, **keys})
        return worlds[key], worlds[key].policy(folder, optim=optim, **settings)

    return policy


def plain_weights(name, folder):
    model, (path, keys, arguments) = load_plain(folder), OPTIMIZERS[name]
    if name == "muon":
        named = dict(model.named_parameters())
        matrices = [named.pop(key) for key in list(named) if ".layers." in key and named[key].ndim == 2]
        optimizers = [
            torch.optim.Muon(matrices, LR, weight_decay=0, **keys, **arguments),
            torch.optim.AdamW(named.values(), LR, weight_decay=0, **keys),
        ]
    else:
        optimizers = [get_object(path)(decay_groups(model), lr=LR, **keys, **arguments)]
    for samples in BATCHES:
        plain_backward(model, samples, 0.7)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


def assert_plain_update(found, name, folder):
    before, expected = load_plain(folder).state_dict(), plain_weights(name, folder)
    moved = [torch.cat([(after[key] - before[key]).flatten() for key in before]) for after in (found, expected)]
    limit = 0.05 if name == "muon" else 1e-4  # Muon orthogonalises in bfloat16, which blows up any rounding
    print(f"{name}: {relative_error(*moved):.1e}")
    assert relative_error(*moved) < limit


def cases(names, layouts, mark=None, family="llama"):
    marks = [getattr(pytest.mark, mark)] if mark else []
    device = "cuda" if mark == "gpu" else "cpu"
    return [
        pytest.param(name, layout, family, device, marks=marks) for layout in layouts.split() for name in names.split()
    ]


@pytest.mark.parametrize(
    ("name", "layout", "family", "device"),
    [
        *cases("sgd muon lamb", "dp2", "system"),
        *cases("adafactor", "tp2", "system"),
        *cases("sgd muon lamb rmsprop adafactor amsgrad", "one", "matrix"),
        *cases("adafactor rmsprop amsgrad Adadelta Adagrad Adam Adamax NAdam RAdam ASGD Rprop", "dp2", "matrix"),
        *cases("sgd muon lamb", "tp2 offload dp2-tp2 hsdp automodel", "matrix"),
        *cases("adafactor", "offload", "matrix"),
        *cases("muon adafactor", "tp2", "matrix", "qwen3_moe"),
        *cases("sgd adafactor", "one dp2 offload", "gpu"),
    ],
)
def test_the_update_is_the_plain_one_also_across_an_offload_and_a_resume(start, tiny, name, layout, family, device):
    world, policy = start(name, layout, tiny(family), device)
    for samples in BATCHES[:2]:
        world.step(policy, samples, LR)
        assert world.run(policy.offload()) or layout == "offload"
    world.save(policy, "saved")
    world.step(policy, BATCHES[2], LR)
    unbroken = world.exported(policy, "unbroken")
    assert_plain_update(unbroken, name, tiny(family))

    _, resumed = start(name, layout, tiny(family), device)
    world.run(resumed.load(Path("saved").absolute()))
    world.step(resumed, BATCHES[2], LR)
    exact = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 0, "atol": LR / 10}
    torch.testing.assert_close(world.exported(resumed, "resumed"), unbroken, **exact)


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["lamb", "sgd", "muon", "adafactor"])
def test_a_checkpoint_moves_between_layouts(start, tiny, name):
    for step, layout in enumerate(("dp2", "one", "tp2")):
        world, policy = start(name, layout, tiny())
        if step:
            world.run(policy.load(Path(f"step_{step}").absolute()))
        world.step(policy, BATCHES[step], LR)
        world.save(policy, f"step_{step + 1}")
    assert_plain_update(world.exported(policy, "model"), name, tiny())


@pytest.mark.matrix
def test_the_ranks_refuse_an_optimizer_that_couples_parameters(start, tiny, worlds):
    with pytest.raises(UserError, match="would give a wrong update on a sharded model"):
        start(f"{OWN}.GloballyNormalized", "dp2", tiny())
    worlds.pop((2, "cpu", None)).close()


@pytest.mark.system
def test_a_run_resumes_bit_for_bit_and_another_optimizer_takes_over_only_when_accepted(rlx, small):
    run = [*small, f"optim._target_={OWN}.Lamb", "optim.beta1=0.5", "algorithm.prompts_per_step=2", "run.steps=2"]
    rlx(*run, "run.dir=unbroken")
    rlx(*run, "run.steps=1")
    rlx(*run)
    assert_same_run("run", "unbroken")
    assert "optim._target_" in rlx(*small, "algorithm.prompts_per_step=2", status=2)
    assert "this one starts afresh" in rlx(*small, "run.accept_changes=true")
    assert metrics("run")[-1]["step"] == 3


@pytest.mark.system
@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ("torch.optim.SGD optim.momentun=0.9", 2, "optim.momentun: torch.optim.SGD has no such argument. Did you mean"),
        ("torch.optim.SGD optim.momentum=-1", 2, "raised ValueError: Invalid momentum value"),
        ("torch.optim.SGD optim.beta1=0.5", 0, "optim.beta1 has no effect with optim._target_=torch.optim.SGD"),
        ("torch.optim.AdamW optim.lrr=1", 2, "Unknown key optim.lrr. Did you mean optim.lr?"),
        ("torch.optim.AdamW optim.eps=0", 2, "optim.eps=0: the value should be a number greater than 0"),
        ("torch.optim.Rprop optim.weight_decay=0.1", 2, "has no weight decay"),
        ("torch.optim.Adafactor optim.eps=1e-8", 2, "takes a list there"),
        ("torch.optim.Adafactor optim.eps=[null,0.01] policy.workers=2", 0, "torch.optim.Adafactor()"),
        ("torch.optim.LBFGS", 2, "without a closure"),
        ("torch.optim.SGD policy=megatron", 2, "policy=megatron cannot take optim._target_=torch.optim.SGD"),
        (f"{OWN}.GloballyNormalized", 0, "GloballyNormalized()"),
        (f"{OWN}.GloballyNormalized policy.tensor_parallel=2", 2, "would give a wrong update on a sharded model"),
        (f"{OWN}.Forgetful optim.momentum=0.5", 0, "A resumed run will differ"),
    ],
)
def test_the_dry_run_says_what_the_optimizer_cannot_do(rlx, small, overrides, status, message):
    assert message in rlx(*small, *f"optim._target_={overrides}".split(), "dry_run=true", status=status)


def test_only_the_keys_that_are_set_replace_the_optimizers_defaults(small):
    def arguments(*overrides):
        return OptimizerFactory.of(checked(*small, *overrides).optim).arguments

    assert arguments("optim._target_=torch.optim.Adagrad") == {"lr": 1e-3, "weight_decay": 0}
    assert arguments(f"optim._target_={OWN}.Lamb", "optim.beta2=0.5")["betas"] == (0.8, 0.5)


def test_host_memory_forgets_the_tensors_that_an_optimizer_has_replaced():
    host = HostMemory(torch.device("cpu"))
    for _ in range(3):
        host.offload([torch.ones(5)])
        host.restore()
    assert len(host._copies) == 1
