import numpy as np
import pytest
import torch

from rlx.cpu.matmul import speed_up_linears
from rlx.models import head as head_module
from rlx.models.head import Head, ScoreRequest
from rlx.records import KeptSets


@pytest.mark.parametrize(("bias", "scale", "softcap"), [(False, 1.0, None), (True, 0.5, 3.0)])
def test_tiled_logprobs_equal_a_full_softmax_and_never_hold_all_logits(device, monkeypatch, bias, scale, softcap):
    monkeypatch.setitem(head_module._TILE_LOGITS, device, 1)
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 1000, bias=bias, device=device)
    hidden = (3 * torch.randn(70, 16, device=device)).requires_grad_()
    targets = torch.cat([torch.tensor([0, 255, 256, 999]), torch.randint(1000, (66,))]).to(device)
    logits = layer(hidden) * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    expected = (logits / 0.7).log_softmax(-1).gather(1, targets[:, None])[:, 0]

    head = Head(layer, scale, softcap)
    found = head.logprobs(hidden, targets, 0.7)
    weights, inputs = torch.randn_like(found), [hidden, *layer.parameters()]
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(output, inputs, weights) for output in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert [tile[1].shape[1] for tile in head.tiles(hidden, head.layer.weight, None, targets)] == [
            256,
            256,
            256,
            232,
        ]


def plain_scores(logits, targets):
    """Random kept sets, and at temperature 0.7 each target's log-probability, the entropy, and that over the set."""
    rng = np.random.default_rng(0)
    sets = [np.union1d(rng.integers(logits.shape[1], size=3 * row), [id]) for row, id in enumerate(targets.tolist())]
    plain, rows = torch.distributions.Categorical(logits=logits / 0.7), logits / 0.7
    kept = [row[target] - row[ids].logsumexp(0) for row, target, ids in zip(rows, targets, sets, strict=True)]
    return KeptSets.of(sets), torch.stack([plain.log_prob(targets), plain.entropy(), torch.stack(kept)]).float()


@pytest.mark.parametrize(("bias", "scale", "softcap"), [(False, 1.0, None), (True, 0.5, 3.0)])
@pytest.mark.parametrize("is_tiled", [True, False])
def test_entropy_and_kept_sets_have_the_plain_values_and_gradient(device, monkeypatch, bias, scale, softcap, is_tiled):
    monkeypatch.setitem(head_module._TILE_LOGITS, device, 1)
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 1000, bias=bias, device=device)
    hidden = (torch.logspace(-1, 2, 70)[:, None] * torch.randn(70, 16)).to(device).requires_grad_()  # flat to peaked
    targets = torch.randint(1000, (70,), device=device)
    logits = layer(hidden) * scale
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    kept_sets, expected = plain_scores(logits.double(), targets)

    request, head = ScoreRequest(targets, 0.7, entropy=True, kept_sets=kept_sets), Head(layer, scale, softcap)
    scores = head.score(hidden, request) if is_tiled else request.of_logits(logits)
    found = torch.stack([scores.values, scores.entropy, scores.kept_logprobs])
    assert scores.kept_logprobs[0] == 0  # its set has one member
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    weights, inputs = torch.randn_like(found), [hidden, *layer.parameters()]
    gradients = (torch.autograd.grad(output, inputs, weights, retain_graph=True) for output in (found, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    assert head.score(hidden, ScoreRequest(targets, 0.7)).entropy is None


def test_a_token_that_a_model_rules_out_adds_no_entropy():
    logits = torch.tensor([[0.0, 0.0, -torch.inf]], requires_grad=True)
    entropy = ScoreRequest(torch.tensor([0]), 0.7, entropy=True).of_logits(logits).entropy
    torch.testing.assert_close(entropy, torch.tensor([2.0]).log())
    torch.testing.assert_close(torch.autograd.grad(5 * entropy, logits)[0], torch.zeros(1, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(("softcap", "columns"), [(None, 1), (30.0, 3)])
def test_the_compiled_head_in_bfloat16_is_near_float32_at_a_real_size(softcap, columns):
    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 151_936, bias=False, device="cuda")
    layer.weight.data = (10 * layer.weight.data).bfloat16().float()
    for rows, temperature in ((600, 1.0), (777, 0.7)):
        hidden = torch.randn(rows, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        targets = torch.randint(151_936, (rows, columns), device="cuda")
        logits = layer(hidden.float())
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        expected = (logits / temperature).log_softmax(-1).gather(1, targets)
        found, weights = Head(layer, softcap=softcap).logprobs(hidden, targets, temperature), torch.randn_like(expected)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        gradients = (torch.autograd.grad(output, [hidden, layer.weight], weights) for output in (found, expected))
        for ours, plain in zip(*gradients, strict=True):
            assert (ours - plain).norm() < 1e-2 * plain.norm()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.matrix), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_compiled_head_has_the_plain_entropy_and_kept_sets(device, monkeypatch):
    """A CPU compiles the same functions, at a small size and in float32."""
    vocabulary, dtype, tolerance = (151_936, torch.bfloat16, 1e-2) if device == "cuda" else (600, torch.float32, 1e-5)
    if device == "cpu":
        monkeypatch.setitem(head_module._TILE_LOGITS, device, 1)
        monkeypatch.setattr(head_module, "_fused", lambda function, *_: head_module.compiled(function, dynamic=True))
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, vocabulary, bias=False, device=device)
    layer.weight.data = (5 * layer.weight.data).bfloat16().float()
    hidden = torch.randn(600, 256, device=device, dtype=dtype, requires_grad=True)
    targets = torch.randint(vocabulary, (600,), device=device)
    kept_sets, expected = plain_scores(layer(hidden.float()), targets)
    scores = Head(layer).score(hidden, ScoreRequest(targets, 0.7, entropy=True, kept_sets=kept_sets))
    found, weights = torch.stack([scores.values, scores.entropy, scores.kept_logprobs]), torch.randn_like(expected)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    gradients = (torch.autograd.grad(output, [hidden, layer.weight], weights) for output in (found, expected))
    for ours, plain in zip(*gradients, strict=True):
        assert (ours - plain).norm() < tolerance * plain.norm()


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 200])
def test_fast_linear_layers_equal_torchs(monkeypatch, rows, onednn):
    monkeypatch.setattr("rlx.cpu.matmul._ONEDNN_FOR_MANY_ROWS", onednn)
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(96, 80), torch.nn.ReLU(inplace=True), torch.nn.Linear(80, 3, bias=False)
    )
    inputs = torch.randn(1, rows, 96, requires_grad=True)

    def run():
        output = model(inputs)
        return output, torch.autograd.grad(output.square().sum(), [inputs, *model.parameters()])

    expected = run()
    speed_up_linears(model)
    assert type(model[0]) is not torch.nn.Linear
    torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
