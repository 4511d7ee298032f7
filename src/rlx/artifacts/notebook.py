"""Shows a run's progress and its report in the output of a Jupyter cell."""

import html
import sys
from typing import Any

_REPORT_HEIGHT = 720  # pixels


def is_active() -> bool:
    """IPython in a terminal has no kernel, and cannot show HTML."""
    return hasattr(_shell(), "kernel")


def cell_number() -> int | None:
    return _shell().execution_count if is_active() else None


def display_html(text: str) -> Any:
    """Show the HTML, and return the handle through which it can be replaced."""
    from IPython.display import display

    return display({"text/html": text, "text/plain": ""}, raw=True, display_id=True)


def framed(page: str) -> str:
    """Return a frame that holds a whole page. Its scripts cannot reach the notebook."""
    style = f"width: 100%; height: {_REPORT_HEIGHT}px; border: 0"
    return f'<iframe title="Report" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'


class NotebookBar:
    """This is a progress bar in a cell's output, which is redrawn after each step."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._handle = display_html(self._html(done, ""))

    def update(self, done: int, description: str) -> None:
        text = f"{done}/{self._total} {description}"
        self._handle.update({"text/html": self._html(done, description), "text/plain": text}, raw=True)

    def close(self) -> None:
        """The bar stays, and shows how far the run has come."""

    def _html(self, done: int, description: str) -> str:
        label = html.escape(f"{done}/{self._total} {description}")
        return f'<progress value="{done}" max="{self._total}"></progress> {label}'


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
