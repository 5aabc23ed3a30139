import pytest

pytest.register_assert_rewrite("tests.scheduling.helpers")


@pytest.fixture
def clock():
    from tests.scheduling.helpers import FakeClock

    return FakeClock()
