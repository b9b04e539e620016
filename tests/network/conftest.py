import contextlib
import os

import pytest

from tests.clouds.gce.iap import Iap
from tests.network.proxy import Proxy


@pytest.fixture(autouse=True)
def no_proxy_variables(isolated):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    for section in ("EC2", "GCP"):
        os.environ.pop(f"DASK_VMPROVIDER__{section}__PROXY", None)


@pytest.fixture
def start_proxy():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(
            contextlib.closing(Proxy(*args, **kwargs))
        )


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()


@pytest.fixture
def start_iap(start_cloud, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(cloud):
            iap = stack.enter_context(contextlib.closing(Iap(cloud, tmp_path / "iap")))
            os.environ.update(iap.environ)
            return iap

        yield start
