"""Which regions a cluster may be in, and leaving one that cannot give it its machines."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from dask_vmprovider import clouds
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.abilities import Bucket, Buckets, require
from dask_vmprovider.controller import events
from dask_vmprovider.errors import PermissionDeniedError, VMProviderError
from dask_vmprovider.options.cluster import Options
from dask_vmprovider.provider import Provider
from dask_vmprovider.session import finding, teardown

if TYPE_CHECKING:
    from dask_vmprovider.session.core import Session


class Choice(NamedTuple):
    """A region that the cluster may run in."""

    options: Options
    provider: Provider
    warning: str = ""
    """What reading the bucket of ``near`` costs from there, if anything."""


def choices(options: Options, provider: Provider) -> list[Choice]:
    """Best first. ``provider`` was made from these options."""
    places, bucket, unknown = options.by_region(), None, ""
    if url := options.bucket_url:
        buckets = require(provider, Buckets, "near")  # type: ignore[type-abstract]
        try:
            bucket = buckets.locate_bucket(url)
        except PermissionDeniedError as error:
            if not options.named_regions:
                raise
            unknown = f"{error.cause} So the cluster may not be beside it."
        if bucket and not options.named_regions:
            places = [options.in_region(region) for region in bucket.regions]
    return [
        Choice(
            each,
            provider if each is options else type(provider)(each),  # type: ignore[call-arg]
            _cost_of_reading(buckets, bucket, each) if bucket else unknown,
        )
        for each in places
    ]


def _cost_of_reading(buckets: Buckets, bucket: Bucket, options: Options) -> str:
    price, region = max((buckets.read_price(bucket, r), r) for r in options.named_regions)
    if not price:
        return ""
    least = buckets.read_price(bucket, bucket.regions[0])
    remedy = "Only a bucket in one region or two is free to read there."
    if least < price:
        remedy = f"Leave the region out to run in {bucket.regions[0]}."
    return (
        f"{options.bucket_url} is in {bucket.place}, so reading it from {region} costs about "
        f"${price:.2f} a GB. {remedy}"
    )


def providers(options: Options, make: Callable[[Options], Provider]) -> list[Provider]:
    """Those whose listings together show every cluster that these options can start."""
    if options.bucket_url and not options.named_regions:
        found = [each.provider for each in choices(options, make(options))]
    else:
        found = [make(each) for each in options.by_region()]
    listed_by = next((c.listed_by for c in clouds.CLOUDS if c.section == options.section), None)
    if len(found) == 1 or listed_by is None:
        return found
    distinct: dict[tuple[str | None, ...], Provider] = {}
    for provider in found:
        distinct.setdefault(tuple(map(provider.site().location.get, listed_by)), provider)
    return list(distinct.values())


def provider_of(name: str, options: Options, make: Callable[[Options], Provider]) -> Provider:
    """The one that lists a cluster of this name, or else the first."""
    first, *others = providers(options, make)
    having = (each for each in others if finding.named(finding.visible(each, None)[0], name))
    if not others or finding.named(finding.visible(first, None)[0], name):
        return first
    return next(having, first)


def enter(session: Session, choice: Choice) -> None:
    with session.creating:
        session.check()
        session.options, session.provider = choice.options, choice.provider
        session.control.caller.use(choice.provider)


def leave(session: Session, reason: str) -> None:
    """Delete what a start has made so far. Its claims then wait for the next ``Found``."""
    control, provider = session.control, session.provider
    deadline = Deadline(session.options.close_timeout, option="close_timeout")
    with session.creating:
        session.check()
        control.send(events.Suspend())
        if not control.settle(deadline):
            raise teardown.leak(provider, [], VMProviderError("A launch got no answer."))
        teardown.sweep(provider, session.record.cluster.id, session.snapshot().known_vms, deadline)
        control.send(events.Relocate(reason))
