"""What the tests of the front share."""

import json
from html.parser import HTMLParser

from dask_vmprovider.manage.account import Account
from dask_vmprovider.model import SCHEDULER, WORKER, ClusterIdentity, Group, LaunchRequest
from tests.kit import CHEAP

CHEAP_FLAGS = [
    f"--option={key}={value if isinstance(value, str) else json.dumps(value)}"
    for key, value in CHEAP.items()
]
HOSTILE = '<img src=x onerror=alert(1)>"\x1b[2J\x1b]0;owned\x07[red] OR labels.a:*'


def assert_inert(text):
    """In a terminal."""
    assert "\x1b[2J" not in text
    assert "\x1b]" not in text
    assert "\x07" not in text


def assert_is_text(page):
    """The hostile string shows in the page, and has made no element or attribute."""
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page)
    assert not {"img", "script", "onerror", "src"} & set(tags)
    assert "<img src=x onerror=alert(1)>" in "".join(texts)
    assert_inert(page)


def plant(cloud, name, workers=1, owner=None, zone=0, **options):
    """A cluster's VMs in a cloud with no guests, as if started on another computer."""
    if zone and cloud.kind == "azure":  # which by default uses no zone
        options["multizone"] = True
    account, cluster = Account(cloud.kind, options), ClusterIdentity.new(name)
    cluster = ClusterIdentity(cluster.id, name, owner or cluster.owner)
    provider = account.provider()
    for number, (role, count) in enumerate(((SCHEDULER, 1), (WORKER, workers))):
        group = Group(role, account.options.shape(role))
        offering = provider.offerings(group.shape)[zone]
        provider.prepare(cluster, [offering])
        token = f"00000000-0000-4000-8000-{number:02}{cluster.id}"
        if count:
            provider.launch(
                LaunchRequest(cluster, group, 0, count, offering, "#cloud-config", token)
            )
    return cluster
