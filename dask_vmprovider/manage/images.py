"""Baking the current environment into a machine image, and the images that there are."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping
from typing import Any

from dask_vmprovider._support import exits
from dask_vmprovider._support.deadline import Deadline
from dask_vmprovider.abilities import Baking, Image, require
from dask_vmprovider.agent import protocol
from dask_vmprovider.agent.hub.watchdog import in_words
from dask_vmprovider.errors import (
    ConfigurationError,
    ImageError,
    OutOfDiskError,
    WaitTimeoutError,
)
from dask_vmprovider.manage import runs
from dask_vmprovider.manage.account import Account
from dask_vmprovider.options import one_vm, parse
from dask_vmprovider.options.declare import checked, nearest
from dask_vmprovider.provider import Provider
from dask_vmprovider.retry import pauses
from dask_vmprovider.session import close, start
from dask_vmprovider.session.core import Session
from dask_vmprovider.ui import progress

_IMAGE_SECONDS = 3600
_FIXED = {
    **dict.fromkeys(("detached", "forward_credentials", "worker_on_scheduler", "local_ssd"), False),
    **{"n_workers": 0, "wait_for_workers": True, "files": (), "idle_timeout": None},
    **{"keep_failed_vms": False, "shutdown_on_close": True, "bootstrap": True, "name": ""},
}
_LIMITS = {"max_lifetime": "3 hours", "no_client_timeout": "5 minutes"}


def bake(account: Account, name: str | None, options: Mapping[str, Any]) -> Image:
    name = checked("name", _name, name or time.strftime("dask-vm-%Y%m%d-%H%M%S", time.gmtime()))
    account = _for_baking(account.with_options(options), name)
    for provider in account.providers():
        account.deadline().call(_baking(provider).check_image_name, name)
    parsed = account.options.for_start()._with(is_baking=True)
    session = start.new(parsed, account.cloud.provider_class(parsed), progress.for_options(parsed))

    def tear_down() -> None:
        close.close(session, session.reason_to_close or "its bake did not finish")

    exits.register(tear_down)
    try:
        start.start(session)
        _seal(session)
        image = _make_image(session, name)
        session.reason_to_close = f"its image {name} was baked"
        return image
    except OutOfDiskError as error:
        error.remedy = (
            "A bake installs in memory, which keeps secrets off the disk. Choose a machine with "
            'more, as with worker_memory="64 GiB", or raise filesystem_size.'
        )
        raise
    finally:
        with exits.uninterrupted():
            tear_down()
            exits.unregister(tear_down)


def images(account: Account) -> list[Image]:
    found = [
        image
        for provider in account.providers()
        for image in account.deadline().call(_baking(provider).images)
    ]
    return sorted(found, key=lambda image: image.created)


def delete(account: Account, name: str) -> Image:
    deadline, names = account.deadline("close_timeout"), []
    for baking in map(_baking, account.providers()):
        for image in deadline.call(baking.images):
            if name in (image.name, image.id):
                deadline.call(baking.delete_image, image)
                return image
            names.append(image.name)
    raise ImageError(
        f"No image named {name!r} was baked here.",
        f"{nearest(name, names)}`dask-vm images` lists them, and no other image is ever deleted.",
    )


def _baking(provider: Provider) -> Baking:
    return require(provider, Baking, "Baking an image")  # type: ignore[type-abstract]


def _name(value: Any) -> str:
    name = parse.text(value)
    if not re.fullmatch(r"[a-z][-a-z0-9]{1,48}[a-z0-9]", name) or name.startswith("ami-"):
        raise ValueError("must be 3 to 50 lower-case letters, digits and hyphens, from a letter on")
    return name


def _for_baking(account: Account, name: str) -> Account:
    """What is configured for clusters gives way. What is asked of this very call is refused."""
    known = account.cloud.options_class
    for key in account.given:
        if one_vm.target_of(known, key) in _FIXED:
            raise ConfigurationError(f"{key} has no effect on an image.", "Leave it out.")
    options = account.options
    if options.docker_image and options.secret_sources not in ([], ["docker_args"]):
        raise ConfigurationError(
            "Extra packages for a container cannot be baked, since Docker would keep their logins.",
            "Build them into docker_image.",
        )
    limits = {key: value for key, value in _LIMITS.items() if not options.is_stated(key)}
    fixed = {key: each for key, each in _FIXED.items() if key in known.declarations()}
    account = runs.on_one_vm(account)
    given = {"progress": "none", **account.given, **limits, **fixed, "name": f"bake-{name}"}
    return account.with_options(given)


def _seal(session: Session) -> None:
    session.listener.say("Putting the environment on the disk.")
    with session.hub() as hub:
        hub.call(protocol.MANIFEST, protocol.Manifest(seal=True))
    session.control.expect(
        lambda now: now.scheduler and now.scheduler.report.get("is_sealed"),
        session.options.start_timeout,
        "the VM to put the environment on its disk",
    )


def _make_image(session: Session, name: str) -> Image:
    """From the running VM, which thus stays under its own limits if this process dies."""
    baking, cluster = _baking(session.provider), session.record.cluster
    deadline, vm = Deadline(_IMAGE_SECONDS), session.scheduler_vm
    assert vm
    session.listener.say(f"Making the image {name}, which takes the cloud some minutes.")
    with session.creating:  # so that teardown finds it
        session.check()
        deadline.call(baking.create_image, cluster, vm, name)
    for pause in pauses(longest=15):
        if image := deadline.call(baking.finish_image, cluster):
            return image
        if deadline.has_passed:
            break
        session.sleep(pause)
    raise WaitTimeoutError(
        f"The cloud did not make the image in {in_words(_IMAGE_SECONDS)}.", "Try again."
    )
