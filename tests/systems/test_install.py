"""rlx works when it is installed away from its checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import ROOT, metrics

pytestmark = pytest.mark.system


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.matrix)])
def test_the_quickstart_runs_from_an_installed_copy(tmp_path, source):
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path("copy", name))
    if source == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "copy")  # by way of the sdist
        requirement = next(Path("dist").glob("*.whl"))
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            call("git", *command.split(), cwd="copy")
        requirement = f"git+file://{tmp_path}/copy"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", requirement)
    shutil.rmtree("copy")

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = call(sys.executable, "-c", "from rlx.config.store import CONF_DIR; print(CONF_DIR)", env=environment)
    assert where.startswith(str(tmp_path / "site"))
    sizes = ["run.steps=1", "validation.max_prompts=4", "algorithm.prompts_per_step=2", "checkpoint.every=0"]
    call(sys.executable, "-m", "rlx", "+recipe=quickstart", "algorithm=dr_grpo", "run.dir=run", *sizes, env=environment)
    assert [row["step"] for row in metrics("run")] == [0, 1]
    assert Path("run/report.html").exists()


def test_every_way_of_installing_brings_the_nccl_of_the_engines():
    """Otherwise weights travel through files. `make test-setup` has resolved each against the package index."""

    def nccl(path):
        return re.search(r"^nvidia-nccl\S+", path.read_text(), re.MULTILINE)[0]

    names = ["make-install", "pip-install", "vllm", "sglang", "trtllm"]
    found = {name: nccl(ROOT / f".venvs/resolved/{name}.txt") for name in names}
    assert found == dict.fromkeys(names, nccl(ROOT / "constraints-gpu.txt"))
