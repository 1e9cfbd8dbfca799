import pytest


@pytest.fixture
def daemon():
    """One with a state directory, which the test may restart."""
    with pytest.importorskip("workers").Daemon() as daemon:
        yield daemon.start()
