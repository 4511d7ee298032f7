"""rlx.train in a real Jupyter kernel."""

import json
import re
import sys
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

from tests.support.runs import ROOT, checkpoints, metrics


@pytest.fixture
def run_cell(tmp_path):
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager._kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run(code, interrupt_after=None):
        """Returns the name of the cell's exception, and its outputs as JSON."""
        outputs = []

        def on_output(message):
            outputs.append(message["content"])
            if interrupt_after and interrupt_after in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=on_output, timeout=1200)
        return reply["content"].get("ename"), json.dumps(outputs)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def check_interrupted_cell(run_cell, cell, folder, steps):
    error, outputs = run_cell(cell, interrupt_after=f"2/{steps} ")
    assert error == "KeyboardInterrupt", outputs
    assert "To resume" in outputs
    assert 2 <= checkpoints(folder)[-1] < steps

    error, outputs = run_cell(cell)
    assert error is None, outputs
    assert [row["step"] for row in metrics(folder) if row["step"]] == list(range(1, steps + 1))
    assert f'<progress value=\\"{steps}\\"' in outputs
    assert outputs.count("<iframe") == 1


@pytest.mark.system
def test_an_interrupted_cell_saves_the_run_and_goes_on_when_it_is_run_again(run_cell, tiny):
    overrides = {"run.dir": "run", "run.steps": 30, "generation.max_new_tokens": 8, "algorithm.prompts_per_step": 1}
    rows = [{"prompt": f"say {n}"} for n in range(5)]
    cell = f"import rlx\nrlx.train(None, {overrides}, model='{tiny()}', data={rows}, reward=lambda text, _: len(text))"
    check_interrupted_cell(run_cell, cell, "run", 30)

    error, outputs = run_cell("rlx.train('quickstrat')")
    assert error == "UserError"
    assert "Did you mean quickstart?" in outputs
    assert run_cell("import asyncio\nawait asyncio.sleep(0)")[0] is None
    assert run_cell("import time\nprint('asleep', flush=True)\ntime.sleep(600)", "asleep")[0] == "KeyboardInterrupt"


@pytest.mark.matrix
@pytest.mark.timeout(1800)
def test_the_five_lines_of_the_manual_train_the_quickstarts_task(run_cell):
    cell, evaluation = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(cell.strip().splitlines()) <= 5
    check_interrupted_cell(run_cell, cell, "runs/first", 20)
    rewards = [row["val/reward"] for row in metrics("runs/first") if "val/reward" in row]
    print(rewards)
    assert rewards[-1] > rewards[0] + 0.25
    assert Path("runs/first/model/model.safetensors").exists()
    error, outputs = run_cell(evaluation)
    assert error is None, outputs
