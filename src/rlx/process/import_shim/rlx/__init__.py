"""Lets another virtualenv import this copy of rlx, and none of the packages that lie beside it."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[3])]
