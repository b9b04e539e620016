import pytest

from tests.compat.released import KINDS, NoHistory, Release


@pytest.fixture(params=KINDS)
def cloud(request, start_cloud):
    return start_cloud(request.param)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    try:
        return Release(tmp_path_factory.mktemp("release"))
    except NoHistory as reason:
        pytest.skip(str(reason))
