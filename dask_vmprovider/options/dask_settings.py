"""Dask's own settings that bear on a cluster manager: each is honoured, or objected to by name.

This computer's configuration also serves other kinds of cluster, so a setting there that cannot
apply gets a warning. One that was given for this very cluster is refused.
"""

from __future__ import annotations

import ssl
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from dask_vmprovider.errors import ConfigurationError, VMProviderWarning

_IDLE = "distributed.scheduler.idle-timeout"
_NO_WORKERS = "distributed.scheduler.no-workers-timeout"
_LIFETIME = "distributed.worker.lifetime.duration"
_SCHEME = "distributed.comm.default-scheme"
_ENCRYPTION = "distributed.comm.require-encryption"
_TLS_VERSIONS = {1.2: ssl.TLSVersion.TLSv1_2, 1.3: ssl.TLSVersion.TLSv1_3}
_OWN_CERTIFICATES = "Pass security=distributed.Security() to use Dask's TLS settings."
_NO_EFFECT = {
    "distributed.deploy.lost-worker-timeout": "A lost worker is started again on its VM, and a "
    "lost VM is replaced.",
    "distributed.deploy.cluster-repr-interval": "The notebook's view is renewed every second.",
}


@dataclass(frozen=True, repr=False)
class DaskSettings:
    """The settings that the VMs would run with, from all the places that can set them."""

    dask_config: Mapping[str, Any]
    env_vars: Mapping[str, str]
    scheduler_options: Mapping[str, Any]
    worker_options: Mapping[str, Any]
    security: Any

    def check(self) -> None:
        if "no_workers_timeout" in self.scheduler_options:
            raise ConfigurationError(
                "Dask's scheduler takes no no_workers_timeout in scheduler_options.",
                f"Pass it as dask_config={{{_NO_WORKERS!r}: ...}}.",
            )
        self._seconds(_NO_WORKERS)
        self._seconds("distributed.scheduler.worker-ttl", self.scheduler_options, "worker_ttl")
        self._check_lifetime()
        self._check_transport()
        for key, why in _NO_EFFECT.items():
            self._object_to(key, why)

    @property
    def idle_timeout(self) -> float | None:
        """The scheduler's, in seconds."""
        return self._seconds(_IDLE, self.scheduler_options, "idle_timeout")

    def for_vms(self) -> dict[str, Any]:
        """What to lay over ``dask_config``."""
        settings: dict[str, Any] = {}
        if self._get(_IDLE):
            # The hub keeps this limit, since it can delete the VMs and say why. Dask takes a key
            # in either spelling, and the last one wins.
            settings = dict.fromkeys((_IDLE, _IDLE.replace("-", "_")))
        for end in ("min", "max") if self.security else ():
            key = f"distributed.comm.tls.{end}-version"
            theirs = getattr(self.security, f"tls_{end}_version", None)
            own = next((name for name, each in _TLS_VERSIONS.items() if each == theirs), None)
            version = self._given(key) or own or self._get(key)
            if version is not None and version not in list(_TLS_VERSIONS):
                raise ConfigurationError(f"{key} is {version!r}.", "Dask takes 1.2 or 1.3.")
            if version not in (None, self._default(key)):
                settings[key] = version
        return settings

    def _check_lifetime(self) -> None:
        options, prefix = self.worker_options, "distributed.worker.lifetime"
        self._seconds(f"{prefix}.stagger", options, "lifetime_stagger")
        restarts = options.get("lifetime_restart", self._get(f"{prefix}.restart"))
        if self._seconds(_LIFETIME, options, "lifetime") and not restarts:
            _warn(
                f"{prefix}.restart is false, but a worker whose lifetime has ended is started "
                "again on its VM, which is still paid for. Set it to true to agree, or use "
                "adapt() or max_lifetime to end VMs."
            )

    def _check_transport(self) -> None:
        scheme = self._get(_SCHEME)
        if not self.security and (self._get(_ENCRYPTION) or scheme == "tls"):
            setting = _ENCRYPTION if self._get(_ENCRYPTION) else _SCHEME
            raise ConfigurationError(
                f"security=False contradicts Dask's setting {setting}, which asks for TLS.",
                "Drop one of them.",
            )
        if scheme not in ("tcp", "tls"):
            self._object_to(_SCHEME, "The VMs speak TLS, or TCP with security=False.")
        if self.security is True:
            for part in ("ca-file", "scheduler.cert", "worker.cert", "client.cert", "ciphers"):
                if self._object_to(f"distributed.comm.tls.{part}", _OWN_CERTIFICATES):
                    break

    def _object_to(self, key: str, why: str) -> bool:
        default = self._default(key)
        if self._get(key) in (None, default):
            return False
        cause = f"Dask's setting {key} has no effect on this cluster."
        if self._given(key) not in (None, dask.config.get(key, None)):
            raise ConfigurationError(cause, f"{why} Leave it out of dask_config and env_vars.")
        _warn(f"{cause} {why}")
        return True

    def _seconds(
        self, key: str, keywords: Mapping[str, Any] | None = None, keyword: str = ""
    ) -> float | None:
        """Dask would find a bad time only on the VM."""
        own = (keywords or {}).get(keyword)
        value = own or self._get(key)
        try:
            seconds = float(parse_timedelta(value) or 0)
        except (ValueError, LookupError, TypeError, AttributeError):
            seconds = -1
        if not seconds >= 0:
            raise ConfigurationError(
                f"Dask's setting {keyword if own else key} is {value!r}, which is no time.",
                'Write it as 90 (seconds) or "10 minutes".',
            )
        return seconds or None

    def _get(self, key: str) -> Any:
        return self._given(key, dask.config.get(key, None))

    def _given(self, key: str, otherwise: Any = None) -> Any:
        """What ``dask_config`` or a ``DASK_*`` entry of ``env_vars`` says."""
        nested: dict[str, Any] = {}
        dask.config.set(self.dask_config, config=nested)
        exported = dask.config.get(key, otherwise, dask.config.collect_env(self.env_vars))
        return dask.config.get(key, exported, nested)

    @staticmethod
    def _default(key: str) -> Any:
        return dask.config.get(key, None, dask.config.merge(*dask.config.defaults))


def _warn(message: str) -> None:
    warnings.warn(message, VMProviderWarning, stacklevel=2)
