"""Generates 4x4 sudoku for a masked model that is small enough for a CPU.

`python -m rlx.examples.sudoku DIR` writes one.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from rlx.envs.sudoku_puzzles import puzzles
from rlx.records import Row


def grids(split: str) -> Iterator[Row]:
    """The prompt is the bare puzzle, since the model knows no words."""
    for puzzle, solution in dict(puzzles(4, 8, 8000 if split == "train" else 256, split)).items():
        yield {"prompt": puzzle, "puzzle": puzzle, "answer": solution}


def write_model(folder: Path) -> None:
    """Write a BERT with random weights and a token for each digit."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models

    vocabulary = [*"01234", "<pad>", "<eos>", "<mask>"]
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    core.decoder = decoders.Fuse()
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "mask")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 6}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), pad_token_id=5, max_position_embeddings=40, initializer_range=0.08, **sizes
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    transformers.BertForMaskedLM(config).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m rlx.examples.sudoku", description=write_model.__doc__)
    parser.add_argument("folder", type=Path, help="a new folder")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")
    write_model(folder)
