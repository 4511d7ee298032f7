"""The manual's commands run, its links lead somewhere, and its config reference is current."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rlx import export, report
from rlx.config.help import reference
from rlx.config.metrics import METRICS
from rlx.config.schema import all_keys
from rlx.examples.sudoku import write_model
from tests.support.manual import blocks, write_files
from tests.support.runs import ROOT, metrics, write_jsonl

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page, module="rlx"):
    lines = [line for block in blocks(page, "bash") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True)[3:] for line in lines if line.startswith(f"python -m {module} ")]


@pytest.mark.system
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_every_command_passes_a_dry_run(rlx, page, tiny, monkeypatch):
    for name in ("F", "problems.jsonl"):
        write_jsonl(name, [{"problem": f"{n} + 1", "answer": n + 1} for n in range(3)])
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text(blocks(ROOT / "docs/recipes.md", "yaml")[0])
    for written in (ROOT / "docs/environments.md", page):
        write_files(written, monkeypatch)
    if Path("make_data.py").exists():
        runpy.run_path("make_data.py")
    for line in (line for block in blocks(page, "bash") for line in block.splitlines() if line.startswith("echo ")):
        subprocess.run(line, shell=True, check=True)
    Path("models").mkdir()
    earlier = ["models/sudoku", *(f"runs/{name}/model" for name in ("sudoku_sft", "sft", "grpo", "first"))]
    for path in map(Path, earlier):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(tiny())
    Path("runs/grpo/checkpoints/step_10").mkdir(parents=True)
    Path("runs/grpo/checkpoints/step_10/state.json").write_text("{}")
    for arguments in commands(page):
        elsewhere = [re.sub(r"\.venvs/fork/.*", sys.executable, own) for own in arguments]
        assert re.search("^logger |^Usage", rlx(*elsewhere, "run.dir=new", "dry_run=true"), re.MULTILINE)


@pytest.mark.system
def test_the_chain_of_stages_runs_and_is_exported_and_reported(rlx, chatty, monkeypatch):
    for number, arguments in enumerate(commands(ROOT / "docs/stages.md")[:3]):
        smaller = (
            [f"model.name={chatty}", "algorithm.prompts_per_step=1"]
            if number == 0
            else ["run.steps=1", "env.workers=1"]
        )
        rlx(*arguments, *smaller, "validation.max_prompts=4", "checkpoint.keep_top_k=null")
    assert metrics("runs/eval")[-1]["val/length"] == metrics("runs/grpo")[-1]["val/length"]
    for page, module in (("stages", export), ("report", report)):
        for arguments in commands(ROOT / f"docs/{page}.md", module.__name__):
            monkeypatch.setattr(sys, "argv", [page, *arguments])
            module.main()
    assert all(
        map(Path.exists, map(Path, ["exported/config.json", "mean/config.json", "both.html", "runs/report.html"]))
    )


@pytest.mark.matrix
def test_the_diffusion_and_evaluation_recipes_run(rlx, chatty):
    write_model(Path("models/sudoku"))
    for arguments in commands(ROOT / "docs/diffusion.md")[:3]:
        assert "Finished 2 steps" in rlx(*arguments, "run.steps=2", "validation.max_prompts=8")
    data = write_jsonl("aime.jsonl", [{"id": 60, "problem": "1 + 1", "solution": "It is 2.", "answer": "002"}])
    smaller = [f"model.name={chatty}", "model.max_seq_len=256", "generation.max_new_tokens=4"]
    assert "val/cons@16" in rlx("+recipe=eval_aime", f"data.validation={data}", *smaller)


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[2:])


@pytest.mark.parametrize("name", ["glossary", "troubleshooting"])
def test_the_keys_and_metrics_that_a_page_names_exist(name):
    text = (ROOT / f"docs/{name}.md").read_text()
    if name == "glossary":  # the other columns are other systems'
        text = " ".join(re.findall(r"^\| ([^|]*)\|", text, re.MULTILINE))
    keys = re.findall(r"`((?:algorithm|checkpoint|cluster|data|env|generation|model|optim|policy|run)\.[\w.]+)", text)
    names = re.findall(r"`((?:train|val|time)/\w+)", text)
    assert keys and set(keys) <= all_keys().keys()
    assert names and set(names) <= set(METRICS)


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference() + "\n", "run `make docs`"
