"""Composes and checks a config as the command line does, and starts nothing."""

from pathlib import Path
from unittest import mock

from rlx import runner
from tests.support.runs import call_main


def checked(*arguments):
    """The Config that these arguments hand to the runner."""
    with mock.patch.object(runner, "launch") as launch:
        assert call_main(arguments) == 0
    return launch.call_args.args[0]


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
