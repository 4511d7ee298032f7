"""`python -m rlx.convert CONFIG.yaml [OVERRIDE...]` prints the recipe."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rlx.convert import algorithm, data, generation, policy, run
from rlx.convert.leftovers import account_for
from rlx.convert.recipe import Recipe
from rlx.convert.source import Source
from rlx.errors import UserError, exit_on_error, first_line
from rlx.terminal import say


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m rlx.convert", description="Prints a NeMo-RL config as a recipe.")
    parser.add_argument("config", type=Path, help="a GRPO config of NeMo-RL or NeMo-Skills")
    parser.add_argument("overrides", nargs="*", help="as NeMo-RL takes them: a.b=1, +a.b=1, ++a.b=1 or ~a.b")
    parser.add_argument("--all", action="store_true", help="also list the keys that affect only speed or logging")
    options = parser.parse_intermixed_args()
    with exit_on_error():
        recipe = convert(options.config, options.overrides, options.all)
        print(recipe.text(f"Converted from NeMo-RL's {options.config.name}."), end="")
        for problem in recipe.start_refusals:
            say(f"warning: {problem}", error=True)
        if problems := recipe.problems():
            raise UserError("\n       ".join(["The recipe needs changes before it runs:", *problems]))
    if not sys.stdout.isatty():
        print("Read the comments at the recipe's end: they say where rlx differs.", file=sys.stderr)


def convert(path: Path, overrides: Sequence[str] = (), list_all: bool = False) -> Recipe:
    source = Source.load(path, overrides)
    recipe = Recipe()
    if not source.has("grpo"):
        raise UserError(f"{path} has no grpo section, and only GRPO configs convert. docs/stages.md has the others.")
    try:
        for part in (policy, generation, algorithm, data, run):
            part.translate(source, recipe)
    except (TypeError, ValueError, AttributeError, KeyError, ZeroDivisionError) as error:
        raise UserError(
            f"{path}: a value at or shortly before {source.last_key} is not of the kind that NeMo-RL takes "
            f"({first_line(error)}). Correct it there, or with an override."
        ) from None
    if recipe.missing:
        raise UserError("\n       ".join([f"{path} needs what rlx lacks:", *dict.fromkeys(recipe.missing)]))
    account_for(source, recipe, list_all)
    return recipe


if __name__ == "__main__":
    main()
