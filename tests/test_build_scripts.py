"""What the Makefile asks of pip on each kind of machine. Nothing is installed: a script stands in for Python."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.runs import ROOT

# It notes what pip is asked to install, makes virtualenvs that hold itself, and answers as the variables say.
PYTHON = """#!/bin/bash
case "$*" in
*--dry-run*) [[ -n $HAS_CPU_TORCH ]] ;;
"-m pip install"*) printf '%s\\n' "${@:4}" >>pip.log ;;
"-m venv"*) mkdir -p "${@: -1}/bin" && cp "$0" "${@: -1}/bin/python" && echo "$0" >venv.log ;;
*libmpi*) [[ -n $HAS_MPI ]] ;;
*"3.12 3.13") [[ $0 == *python3.12 ]] ;;
*"import tensorrt_llm") [[ -z $IMPORT_FAILS ]] ;;
esac
"""
TOOLS = "awk bash cp dirname env grep ln make mkdir mktemp mv rm sed touch"


def write_program(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)


@pytest.fixture
def make(tmp_path):
    shutil.copytree(ROOT / "scripts", "scripts")
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "constraints-gpu.txt"):
        shutil.copy(ROOT / name, name)
    write_program("bin/python3", PYTHON)
    for tool in TOOLS.split():
        Path("bin", tool).symlink_to(shutil.which(tool))

    def run(*arguments, fails=False, **variables):
        environment = {"PATH": str(tmp_path / "bin"), "CUDA_HOME": str(tmp_path / "cuda"), **variables}
        result = subprocess.run(["make", *arguments], env=environment, capture_output=True, text=True)
        assert bool(result.returncode) == fails, result.stderr
        return result.stderr

    return run


def pins(path):
    return [line for line in Path(path).read_text().splitlines() if not line.startswith("#")]


@pytest.mark.parametrize(
    ("has_gpu", "has_cpu_torch", "arguments", "expected"),
    [
        pytest.param(True, "yes", [], "constraints-gpu.txt", id="GPU machine"),
        pytest.param(False, "", [], "constraints-gpu.txt", id="login node"),
        pytest.param(False, "yes", [], "constraints.txt", id="CPU machine"),
        pytest.param(False, "yes", ["PINS=gpu"], "constraints-gpu.txt", id="image"),
        pytest.param(True, "", ["PINS=ci"], "constraints.txt", id="CI"),
    ],
)
def test_install_takes_the_pins_that_suit_the_machine(make, has_gpu, has_cpu_torch, arguments, expected):
    if has_gpu:
        write_program("bin/nvidia-smi", "#!/bin/bash")
    make("install", *arguments, HAS_CPU_TORCH=has_cpu_torch)
    asked = pins("pip.log")
    taken = pins(asked[asked.index("--constraint") + 1])
    assert set(pins(expected)) <= set(taken)
    assert {Requirement(pin).name for pin in pins("constraints.txt")} <= {Requirement(pin).name for pin in taken}
    assert len([pin for pin in taken if Requirement(pin).name in ("torch", "triton")]) == 2


def test_gym_packages_are_added_to_a_built_gym_as_gym_writes_them(make):
    make("gym")
    url = "git+file:///srv/Skills.git@da85a881#subdirectory=tools"
    make("gym", f"GYM_PACKAGES=nemo-skills-tools @ {url} sympy")
    added = map(Requirement, pins("pip.log")[-2:])
    assert [(requirement.name, requirement.url) for requirement in added] == [
        ("nemo-skills-tools", url),
        ("sympy", None),
    ]


def test_trtllm_names_all_that_is_missing_before_it_installs(make):
    message = make("trtllm", fails=True)
    assert all(need in message for need in ("Python 3.12", "libopenmpi-dev", "CUDA_HOME"))
    assert not Path(".venvs").exists()


def test_trtllm_takes_python_3_12_and_is_built_only_once_it_imports(make):
    write_program("bin/python3.12", PYTHON)
    write_program("cuda/bin/nvcc", "#!/bin/bash\necho Cuda compilation tools, release 13.2, V13.2.78")
    assert "importing it fails" in make("trtllm", fails=True, HAS_MPI="yes", IMPORT_FAILS="yes")
    assert not Path(".venvs/trtllm/.installed").exists()
    make("trtllm", HAS_MPI="yes")
    assert Path(".venvs/trtllm/.installed").exists()
    assert pins("venv.log")[0].endswith("python3.12")
    assert set(pins("constraints-gpu.txt")) & set(pins("pip.log"))  # the NCCL of rlx's torch


def test_a_python_is_chosen_by_its_version():
    def find(lowest, below):
        command = [ROOT / "scripts/find-python", lowest, below, "no-such-python", sys.executable]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    minor = sys.version_info.minor
    assert find(f"3.{minor}", f"3.{minor + 1}") == sys.executable
    assert find(f"3.{minor + 1}", "4") == find("3.0", f"3.{minor}") == ""
