"""Proxies as users write them: a URL, a command, or the usual variables."""

from __future__ import annotations

import contextlib
import ipaddress
import re
import urllib.request
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from dask_vmprovider.options import parse

_PORTS = {
    "http": 80,
    "https": 443,
    **dict.fromkeys(("socks5", "socks5h", "socks4", "socks4a"), 1080),
}
PLACEHOLDER = re.compile(r"%(.?)", re.DOTALL)


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    port: int
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    @classmethod
    def at(cls, url: str) -> Proxy:
        """No error quotes the URL, which may hold a password."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port or _PORTS[parts.scheme]
            is_whole = parts.path in ("", "/") and not (parts.query or parts.fragment)
            if (
                parts.scheme in _PORTS
                and is_whole
                and re.fullmatch(r"[\w.:-]+", parts.hostname or "")
            ):
                login = unquote(parts.username or ""), unquote(parts.password or "")
                return cls(parts.scheme, parts.hostname or "", port, *login)
        except (ValueError, KeyError):
            pass
        raise ValueError(
            'must be a URL such as "http://proxy:3128" or "socks5://user:password@proxy:1080", '
            "with any of / ? # [ ] in the login percent-encoded"
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Route:
    """How this computer has been told to reach a cluster."""

    proxy: Proxy | Literal[False] | None = False
    """None leaves it to the variables."""
    command: str | None = field(default=None, repr=False)
    uses_cloud_tunnel: bool = False


def url_or_false(value: Any) -> str | Literal[False]:
    if parse.typed(value) is False or str(value).strip().lower() in ("false", "none", "direct"):
        return False
    Proxy.at(url := "" if parse.typed(value) is True else parse.text(value))
    return url


def http_url(value: Any) -> str:
    url = parse.text(value)
    if Proxy.at(url).scheme != "http":
        raise ValueError(
            "must be an http:// URL, which is the only kind that every installer takes"
        )
    return url if "://" in url else f"http://{url}"


def command(value: Any) -> str:
    text = parse.text(value)
    if not {*PLACEHOLDER.findall(text)} <= {*"hpniz%"}:
        raise ValueError("knows only %h, %p, %n, %i and %z. Write %% for a percent sign")
    return text


def from_variables() -> Proxy | None:
    """On macOS and Windows, from the system's settings too. One that is unusable counts as none."""
    found = urllib.request.getproxies()
    with contextlib.suppress(ValueError):
        if "*" not in _exceptions():
            return Proxy.at((found.get("https") or found.get("all") or "").strip())
    return None


def is_excepted(host: str, port: int) -> bool:
    """Whether ``no_proxy`` has the host: by name, by suffix, by address or in a range."""
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host)
        if any(address in each for each in excepted_ranges()):
            return True
    listed = {"no": ",".join(each.removeprefix("*") for each in _exceptions())}
    bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    return bool(bypass(f"{host}:{port}", listed))


def excepted_ranges() -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    ranges = []
    for entry in _exceptions():
        with contextlib.suppress(ValueError):
            ranges.append(ipaddress.ip_network(entry, strict=False))
    return ranges


def _exceptions() -> list[str]:
    return re.findall(r"[^\s,;]+", urllib.request.getproxies().get("no", ""))
