import pytest


@pytest.fixture
def rig(started):
    """The engine that the test's file has started, with the weights of its first model again."""
    started.run(started.update(0))
    return started
