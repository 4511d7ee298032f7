import pytest


@pytest.fixture(scope="module")
def worlds():
    """The groups of ranks that a file's tests have started, and share."""
    yield (started := {})
    for world in started.values():
        world.close()
