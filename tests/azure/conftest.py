import pytest


@pytest.fixture
def cloud(start_cloud):
    """No guest runs, unless a test sets ``cloud.host.kind``."""
    return start_cloud("azure", guests="none")
