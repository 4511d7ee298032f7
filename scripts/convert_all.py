"""Converts every GRPO config under a folder, such as NeMo-RL's examples/, and counts the outcomes."""

import argparse
from collections import Counter
from pathlib import Path

from rlx.convert.__main__ import convert
from rlx.convert.source import Source
from rlx.errors import UserError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--to", type=Path, help="a folder for the recipes")
    options = parser.parse_args()
    counts = Counter[str]()
    for path in sorted(options.folder.rglob("*.yaml")):
        try:
            source = Source.load(path, [])
        except UserError as error:
            print(f"unreadable  {path}: {error}")
            continue
        if not source.has("grpo"):
            continue
        text_only = not source.peek("policy.is_vlm") and "vlm" not in source.peek("data.default.processor", "")
        in_scope = text_only and source.peek("policy.generation.backend") in ("vllm", "sglang", "trtllm")
        try:
            recipe = convert(path)
            problems = recipe.problems()
        except UserError as error:
            problems = str(error).splitlines()[1:] or [str(error)]
        scope = "text on those three engines" if in_scope else "others"
        counts[f"{scope}, {'refused' if problems else 'converted'}"] += 1
        if problems:
            print(f"refused     {path.name}: {' '.join(map(str.strip, problems))}", flush=True)
        elif options.to:
            (options.to / f"{path.stem}.yaml").write_text(recipe.text(path.name))
    print(*(f"{count:4}  {outcome}" for outcome, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
