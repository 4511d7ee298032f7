"""Puts the data, the script and Plotly into one file."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path

from rlx.artifacts import files
from rlx.artifacts.report.content import content
from rlx.artifacts.run_folder import RunFolder
from rlx.errors import UserError

_HERE = Path(__file__).parent


def write_report(path: Path, title: str, runs: Mapping[str, RunFolder]) -> None:
    import jinja2

    if not (plotly := importlib.util.find_spec("plotly")) or not plotly.origin:  # only its script is needed
        raise UserError("The report needs Plotly, which is not installed. Run: pip install plotly")
    parts = {
        "library": Path(plotly.origin).parent / "package_data/plotly.min.js",
        **{name: _HERE / f"page.{name}" for name in ("js", "css", "html")},
    }
    texts = {name: part.read_text(encoding="utf-8") for name, part in parts.items()}
    # With no < in it, nothing that a model wrote can end the element that holds it.
    data = json.dumps(content(runs), separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c")
    files.write_text(path, jinja2.Template(texts.pop("html"), autoescape=True).render(title=title, data=data, **texts))
