"""What a run shows while it goes: a line for each step, under a live bar on a terminal."""

import datetime
import logging
import time
from collections import deque
from statistics import fmean

from rlx.artifacts import notebook
from rlx.config.secrets import concealed
from rlx.records import Metrics
from rlx.terminal import guard_output, say

_COLUMNS = {
    "train/reward": "reward {:.3f}",
    "train/loss": "loss {:.4f}",
    "train/accuracy": "accuracy {:.2f}",
    "train/value_loss": "value loss {:.3f}",
    "train/teacher_kl": "teacher KL {:.3f}",
    "train/length": "length {:.0f}",
    "train/turns": "turns {:.1f}",
    "train/entropy": "entropy {:.2f}",
    "train/too_long_prompts": "skipped {:.0f} too long",
    "train/skipped_prompts": "{:.0f} skipped",
    "train/failed_episodes": "{:.0f} failed",
    "val/reward": "val/reward {:.3f}",
    "val/loss": "val/loss {:.4f}",
    "val/accuracy": "val/accuracy {:.3f}",
    "val/teacher_kl": "val/teacher_kl {:.4f}",
    "val/too_long_prompts": "val skipped {:.0f} too long",
    "val/skipped_prompts": "val {:.0f} skipped",
    "val/failed_episodes": "val {:.0f} failed",
    "val/reward_floor": "val/reward_floor {:.3f}",
}


class _ConsoleHandler(logging.Handler):
    """This log handler prints rlx's messages with secrets concealed, and each warning only once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()  # a sweep checks each member twice

    def emit(self, record: logging.LogRecord) -> None:
        message = concealed(record.getMessage())  # before a cut can leave half of a secret
        if record.levelno < logging.WARNING:
            say(message)
        elif message not in self._warned:
            self._warned.add(message)
            say(f"{record.levelname.lower()}: {message}", error=True)


def log_to_console() -> None:
    """Prints rlx's log from now on. Earlier warnings may be shown again, as each run of a sweep needs."""
    guard_output()
    logger = logging.getLogger("rlx")
    logger.handlers, logger.propagate = [_ConsoleHandler()], False
    logger.setLevel(logging.INFO)


class Progress:
    """This is the console's display of a run: a line of metrics for each step, and the progress bar."""

    def __init__(self, step: int, steps: int) -> None:
        from rlx.artifacts.progress_bar import ProgressBar  # a dry run is spared the import of rich

        self._steps = steps
        self._durations: deque[float] = deque(maxlen=20)  # with validation and saving, which are part of the wait
        self._last = time.monotonic()
        self._bar = notebook.NotebookBar(step, steps) if notebook.is_active() else ProgressBar(step, steps)

    def show(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        now = time.monotonic()
        parts = [template.format(metrics[name]) for name, template in _COLUMNS.items() if _worth_showing(name, metrics)]
        if "time/step" in metrics:
            self._durations.append(max(now - self._last, metrics["time/step"]))
            time_left = datetime.timedelta(seconds=round(fmean(self._durations) * (self._steps - step)))
            tokens = metrics.get("tokens/generated", metrics.get("tokens/trained", 0))
            pace = f"{tokens / metrics['time/step']:,.0f} tokens/s  {time_left} left"
            self._bar.update(step, "  ".join([*parts[:1], pace]))
            parts.append(pace)
        self._last = now
        say("  ".join([f"step {step:>{len(str(self._steps))}}/{self._steps}", *parts]))

    def close(self) -> None:
        self._bar.close()


def _worth_showing(name: str, metrics: Metrics) -> bool:
    if name == "train/loss" and "train/reward" in metrics:  # a policy loss says little
        return False
    if name == "train/turns":
        return metrics.get(name, 1) != 1
    return name in metrics and (bool(metrics[name]) or not name.endswith(("_prompts", "_episodes")))
