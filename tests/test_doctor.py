"""`python -m rlx.doctor` passes on a sound machine, and names the remedy on another."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from rlx.doctor import engines, gpu, host, numerics
from rlx.doctor.child import in_child
from rlx.errors import UserError
from rlx.generation.torch import patterns
from rlx.models import gpu_check, tree_attention


@pytest.mark.system
@pytest.mark.timeout(400)
def test_this_machine_passes_with_its_real_engines_and_sandbox():
    result = subprocess.run([sys.executable, "-m", "rlx.doctor"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    checks = json.loads(Path("rlx-doctor.json").read_text())["checks"]
    for name in ("compiler", "vllm", "sglang", "sandbox", "tree attention", "decoding", "training"):
        assert checks[name]["status"] == "ok", checks[name]
        assert name in result.stdout
    assert checks["training"]["details"]["tokens_per_second"] > 0


@pytest.mark.parametrize("check", [numerics.tree_attention, numerics.decoding])
def test_a_sound_device_passes_in_bfloat16(check, device, monkeypatch):
    monkeypatch.setitem(numerics._DTYPES, "cpu", "bfloat16")
    finding = check(device)
    assert finding.status == "ok", finding.summary


def test_wrong_decoding_is_found_in_bfloat16(monkeypatch):
    def one_position_late(*caches):
        return [(token, position + 1, offset, slot) for token, position, offset, slot in decode_rows(*caches)]

    decode_rows = patterns.decode_rows
    monkeypatch.setitem(numerics._DTYPES, "cpu", "bfloat16")
    monkeypatch.setattr(patterns, "decode_rows", one_position_late)
    assert numerics.decoding("cpu").status == "failed"


def test_wrong_attention_is_found(monkeypatch):
    assert numerics.tree_attention("cpu").status == "ok"

    def causal(self, rows, columns, window):
        return columns <= self._nodes[rows, None]

    monkeypatch.setattr(tree_attention.TreeAttention, "visible", causal)
    finding = numerics.tree_attention("cpu")
    assert finding.status == "failed"
    assert "Do not train" in finding.remedy


@pytest.mark.parametrize(
    ("check", "seconds", "summary", "remedy"),
    [
        ("os:abort", 60, "It ended with status -6", "Try again."),
        ("signal:pause", 1, "It did not finish in 1 s", "Try again."),
        ("no_such_module:check", 60, "No module named 'no_such_module'", "Try again."),
    ],
)
def test_a_crash_or_a_hang_is_a_finding_with_a_remedy(check, seconds, summary, remedy):
    finding = in_child(check, seconds=seconds, remedy="Try again.")
    assert (finding.status, finding.remedy) == ("failed", remedy)
    assert summary in finding.summary


def test_a_gpu_that_cannot_compute_is_refused_with_the_remedy(monkeypatch):
    def too_old(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr("torch.ones", too_old)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    with pytest.raises(UserError, match=r"(?s)too old.*Update the driver"):
        gpu.driver()


def test_a_triton_that_cannot_compile_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "rlx.models.triton_probe", None)
    with pytest.raises(UserError, match="apt install gcc python3-dev"):
        gpu_check.require_triton()


def test_a_missing_compiler_fails_only_on_a_gpu(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert [gpu.compiler(device).status for device in ("cpu", "cuda")] == ["absent", "failed"]


def test_an_engine_with_another_nccl_gets_a_warning():
    finding = engines.describe("vllm", "numpy", "cpu", "NCCL 2.1.0")
    assert finding.status == "warning"
    assert "through files" in finding.remedy


def test_a_low_hard_limit_on_open_files_gets_a_warning(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, 1024))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    assert (host.open_files().status, host.open_files().details) == ("warning", {"limit": 1024})
