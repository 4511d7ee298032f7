"""Puts the data, the script and BokehJS into one file."""

import importlib.util
import json
import logging
from collections.abc import Iterator, Mapping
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
    html, css, js = ((_HERE / f"page.{suffix}").read_text(encoding="utf-8") for suffix in ("html", "css", "js"))
    # With no < in it, nothing that a model wrote can end the element that holds it.
    data = json.dumps(content(runs), separators=(",", ":"), ensure_ascii=False, allow_nan=False).replace("<", "\\u003c")
    libraries = [_lines(scripts / name) for name in ("bokeh.min.js", "bokeh-api.min.js")]
    template = jinja2.Template(html, autoescape=True)
    files.write_text(path, template.generate(title=title, data=data, css=css, js=js, libraries=libraries))


def _lines(path: Path) -> Iterator[str]:
    """Reads a script in pieces, since copies of the whole would add 10 MB to the memory of a run."""
    with path.open(encoding="utf-8") as file:
        yield from file
