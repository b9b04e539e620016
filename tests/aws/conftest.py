import uuid

import botocore.config
import botocore.session
import pytest

from dask_vmprovider.aws.options import EC2Options
from dask_vmprovider.aws.provider import EC2Provider
from dask_vmprovider.model import WORKER, ClusterIdentity, Group, LaunchRequest

_SESSION = botocore.session.get_session()


class Driver:
    """A provider and one cluster, driven as the controller drives them."""

    def __init__(self, **arguments):
        self.options = EC2Options.load(arguments)
        self.provider = EC2Provider(self.options)
        self.cluster = ClusterIdentity.new()
        self.group = Group(WORKER, self.options.shape(WORKER))

    def prepare(self):
        offerings = self.provider.offerings(self.group.shape)
        self.provider.prepare(self.cluster, offerings)
        return offerings

    def request(self, count=1, first=0, spot=False, user_data="#cloud-config\n"):
        best = self.prepare()[0]
        offering = type(best)(**{**vars(best), "spot": spot})
        token = str(uuid.uuid4())
        return LaunchRequest(self.cluster, self.group, first, count, offering, user_data, token)

    def launch(self, *args, **keywords):
        return self.provider.launch(self.request(*args, **keywords)).vms

    def list(self):
        return self.provider.list_vms(self.cluster.id)

    def leftovers(self):
        return self.provider.leftovers(self.cluster.id)


@pytest.fixture
def cloud(start_cloud):
    cloud = start_cloud("ec2", guests="none")
    cloud.pending_seconds = 0
    return cloud


@pytest.fixture
def sdk(cloud):
    """Makes plain clients that never retry."""

    def client(service="ec2", key=cloud.key, **config):
        return _SESSION.create_client(
            service,
            region_name=cloud.region,
            endpoint_url=cloud.server.url,
            aws_access_key_id=key.id,
            aws_secret_access_key=key.secret,
            aws_session_token=key.token,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, **config),
        )

    return client
