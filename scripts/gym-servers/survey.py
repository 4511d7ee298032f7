"""Trains for one step on the example rows of each server that comes with NeMo Gym, and writes docs/gym-servers.md.

Run it from the checkout, with no network: `make gym-servers`. The policy is a tiny model whose answers are scripted.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import trial
from examples import Example, find_examples

ROOT = Path(__file__).parents[2]
_PAGE = """\
# Gym's servers under rlx

`make gym-servers` writes this page. It tries each server of nemo-gym {version} that has example rows, in the
virtualenv that `make gym` builds, with no network. A tiny model with scripted answers trains for one step on three of
those rows, in a mixture with another environment, which must lose no episode. [Gym](gym.md) has the remedies.

A server that is refused for its judge is tried again, with a judge that answers every call with an error. Its episodes
must then fail, and not be trained as wrong answers.

{summary}

| Server | With rlx | Reason, or episodes trained | With a broken judge |
|---|---|---|---|
{rows}
"""


def page(version: str, outcomes: dict[str, trial.Outcome]) -> str:
    verdicts = [outcome["verdict"] for outcome in outcomes.values()]
    counts = [f"| {verdict} | {verdicts.count(verdict)} |" for verdict in sorted(set(verdicts), reverse=True)]
    rows = [
        f"| `{name}` | {outcome['verdict']} | {outcome['detail']} | {outcome.get('broken_judge', '')} |"
        for name, outcome in sorted(outcomes.items())
    ]
    summary = "\n".join(["| With rlx | Servers |", "|---|---|", *counts])
    return _PAGE.format(version=version, summary=summary, rows="\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", help="only these; the others keep what --folder holds of them")
    parser.add_argument("--folder", type=Path, help="keeps the runs, so that a survey can go on where it stopped")
    parser.add_argument("--gym", type=Path, default=ROOT / ".venvs/gym", help="Gym's virtualenv")
    options = parser.parse_args()
    [package] = options.gym.absolute().glob("lib/*/site-packages/nemo_gym-*.dist-info")
    examples: dict[str, Example] = find_examples(package.parent)
    if unknown := set(options.servers) - examples.keys():
        parser.error(f"Gym has no example rows for {', '.join(sorted(unknown))}.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).absolute()
        model = trial.write_model(folder / "model")
        for name in options.servers or [name for name in examples if not (folder / f"{name}.json").exists()]:
            outcome = trial.try_server(examples[name], options.gym.absolute(), model, folder / name)
            (folder / f"{name}.json").write_text(json.dumps(outcome))
            print(name, *outcome.values(), sep="  ", flush=True)
        files = [folder / f"{name}.json" for name in examples]
        outcomes = {file.stem: json.loads(file.read_text()) for file in files if file.exists()}
    if outcomes.keys() == examples.keys():
        version = re.findall(r"-([\d.]+)\.dist", package.name)[0]
        (ROOT / "docs/gym-servers.md").write_text(page(version, outcomes))


if __name__ == "__main__":
    main()
