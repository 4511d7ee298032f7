"""Repositories in a cache of the hub that only the test knows of."""

import shutil
from pathlib import Path

import huggingface_hub

COMMIT = "a" * 40


def publish(folder, name, commit, *refs):
    """Puts the folder into the cache as this commit, and points these branches or tags at it."""
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    for ref in refs:
        (repository / "refs" / ref).write_text(commit)
