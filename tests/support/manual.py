"""The manual's pages, as the tests read them."""

import re
import sys
from pathlib import Path


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def write_files(page, monkeypatch):
    """Writes each block whose first line is the name of its file."""
    for block in (*blocks(page, "python"), *blocks(page, "yaml")):
        if named := re.match(r"# (\w+\.py|[\w/]+\.yaml$)", block, re.MULTILINE):
            path = Path(named[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
            monkeypatch.delitem(sys.modules, path.stem, raising=False)
