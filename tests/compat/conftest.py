import pytest

from tests.compat.released import NoHistory, Release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return Release(tmp_path_factory.mktemp("release"))
    except NoHistory as reason:
        pytest.skip(str(reason))
