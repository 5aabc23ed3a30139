import pytest

from tests.scheduling.helpers import FakeClock


@pytest.fixture
def clock():
    return FakeClock()
