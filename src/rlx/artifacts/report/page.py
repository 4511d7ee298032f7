"""Puts the data, the script and BokehJS into one file."""

import importlib.util
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from rlx.artifacts import files
from rlx.artifacts.report.content import content
from rlx.artifacts.run_folder import RunFolder
from rlx.errors import UserError, first_line

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent


def refresh_report(folder: RunFolder) -> None:
    """Writes the report in a run's folder. A failure is only a warning, since the report can be made again."""
    folder.check_lock()
    try:
        name = folder.saved_config["run.name"]
        write_report(folder.report, name, {name: folder})
    except (OSError, UserError) as error:
        log.warning("The report was not written: %s. `python -m rlx.report` makes it.", first_line(error))


def write_report(path: Path, title: str, runs: Mapping[str, RunFolder]) -> None:
    import jinja2

    if not (bokeh := importlib.util.find_spec("bokeh")) or not bokeh.origin:  # only its scripts are needed
        raise UserError("The report needs Bokeh, which is not installed. Run: pip install bokeh")
    scripts = Path(bokeh.origin).parent / "server/static/js"
    parts = {
        "library": scripts / "bokeh.min.js",
        "library_api": scripts / "bokeh-api.min.js",
        **{name: _HERE / f"page.{name}" for name in ("js", "css", "html")},
    }
    texts = {name: part.read_text(encoding="utf-8") for name, part in parts.items()}
    # With no < in it, nothing that a model wrote can end the element that holds it.
    data = json.dumps(content(runs), separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c")
    files.write_text(path, jinja2.Template(texts.pop("html"), autoescape=True).render(title=title, data=data, **texts))
