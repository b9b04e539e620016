"""Runs uv and micromamba, and tells their failures apart."""

from __future__ import annotations

import os
import platform
import re
import ssl
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, Sequence

from ..steps import Context, Failure
from . import download, throttling
from .indexes import uv_toml

NO_ROOM = "Raise filesystem_size, or leave large packages out with package_sync_ignore."
_NO_ROUTE = re.compile(
    r"(?i)dns error|tcp connect error|client error \(connect\)|could(n.t| not) (resolve|connect)"
    r"|failed to connect|timeout was reached|operation timed out|network is unreachable"
    r"|temporary failure (in name resolution|resolving)|no such host|dial tcp|Client\.Timeout"
)
# The last is apt's: its lock on the package lists has no timeout.
_THROTTLED = re.compile(
    r"(?i)\b(429|50[0234]) +(too many|internal server|bad gateway|service|gateway)"
    r"|(status|status code|returned error):? (429|50[0234])\b|toomanyrequests"
    r"|connection reset by peer|could not get lock /var/"
)
_URL = re.compile(r"https?://[^\s)\]`'\"]+")
_URL_FLAGS = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links")
_VALUE_FLAGS = (
    *("-r", "--requirement", "-c", "--constraint", "--only-binary", "--no-binary", "-C"),
    *("--config-settings", "--trusted-host", "--index-strategy", "--exclude-newer"),
)
# pip's, which uv refuses and which change nothing here.
_IDLE_FLAGS = ("--user", "--no-input", "--prefer-binary", "--no-warn-script-location")


def write_private(path: Path, text: str) -> str:
    """Replace a file in one step. It may hold credentials."""
    partial = path.with_name(path.name + ".partial")
    partial.touch(mode=0o600)
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
    return str(path)


def with_system_authorities(pem: str) -> str:
    paths = [ssl.get_default_verify_paths().cafile, "/etc/ssl/certs/ca-certificates.crt"]
    system = [Path(path) for path in paths if path and os.path.isfile(path)]
    return "\n".join([*(path.read_text("utf-8") for path in system[:1]), pem])


class Tools:
    def __init__(self, spec: Mapping[str, Any], context: Context, shared: bool = True) -> None:
        self.spec = spec
        self.context = context
        self.folder = context.home / "install"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        cache = os.environ.get("UV_CACHE_DIR") if shared else None
        self.uv_cache = Path(cache or self.folder / "cache")
        self.shares_cache = bool(cache)
        self.cache = self.uv_cache / "dask-vm" if cache else self.folder

    @property
    def target(self) -> Mapping[str, Any]:
        targets: Mapping[str, Mapping[str, Any]] = self.spec["targets"]
        found = targets.get("local") or targets.get(platform.machine())
        if found is None:
            raise Failure(
                "install",
                f"The packages are for {' and '.join(targets)}, and this is {platform.machine()}.",
                "Use a machine type of that architecture.",
            )
        return found

    def write(self, name: str, text: str) -> str:
        return write_private(self.folder / name, text)

    def run(
        self,
        command: Sequence[str],
        doing: str,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
    ) -> list[str]:
        """Run a command, and again for some minutes while a server throttles it."""
        return throttling.retrying(
            lambda: self.run_once(command, doing, env, stdin), self.context.log
        )

    def run_once(
        self,
        command: Sequence[str],
        doing: str,
        env: Mapping[str, str] | None = None,
        stdin: str = "",
    ) -> list[str]:
        self.context.log(f"{doing}.")
        try:
            return self.context.run(command, kind="install", doing=doing, env=env, stdin=stdin)
        except Failure as failure:
            said = "\n".join(failure.tail)
            if re.search(r"(?i)no space left on device|disk quota exceeded", said):
                raise Failure(
                    "disk", f"{doing} filled the disk.", NO_ROOM, failure.tail
                ) from failure
            if sign := _THROTTLED.search(said):
                url = _URL.search(said, said.rfind("\n", 0, sign.start()) + 1)
                indexes = self.spec.get("indexes", {})
                wait = download.retry_after(url[0], indexes, self.certificates) if url else ""
                cause = f"{doing} was refused for now ({sign[0]})."
                raise throttling.Throttled(cause, wait, failure.tail) from failure
            if _NO_ROUTE.search(said):
                cause = f"{doing} failed, for want of a route to the index."
                raise Failure("index", cause, download.NO_ROUTE, failure.tail) from failure
            failure.remedy = "Mend or leave out what the installer's last lines name."
            raise

    @cached_property
    def certificates(self) -> str | None:
        """The system's authorities and the client's, if the client has its own."""
        if "certificates" not in self.spec:
            return None
        own = self.context.fetch(self.spec["certificates"]["file"]).read_text("utf-8")
        return self.write("authorities.pem", with_system_authorities(own))

    @cached_property
    def uv(self) -> str:
        source = self.target["uv"]
        if "path" in source:
            return str(source["path"])
        if "file" not in source and (baked := sorted(self.folder.glob("uv-*/uv"))):
            return str(baked[0])  # an image's, whose VMs may have no way to a later one
        if "file" in source:
            source = {**source, "archive": self.context.fetch(source["file"])}
        return str(self._program("uv", source, self.spec["indexes"]))

    def _program(self, name: str, source: Mapping[str, Any], indexes: Mapping[str, Any]) -> Path:
        return throttling.retrying(
            lambda: download.program(name, source, self.cache, indexes, self.certificates),
            self.context.log,
        )

    @cached_property
    def uv_env(self) -> dict[str, str]:
        env = {
            "UV_CONFIG_FILE": self.write("uv.toml", uv_toml(self.spec["indexes"])),
            "UV_CACHE_DIR": str(self.uv_cache),
            "UV_PYTHON_INSTALL_DIR": str(self.cache / "python"),
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_HTTP_RETRIES": "2",
            "UV_NO_PROGRESS": "1",
            "NO_COLOR": "1",
        }
        return {**env, "SSL_CERT_FILE": self.certificates} if self.certificates else env

    @property
    def _micromamba_source(self) -> Mapping[str, str]:
        system = {"Darwin": "osx", "Windows": "win"}.get(platform.system(), "linux")
        machine = re.sub(r"x86_64|amd64", "64", platform.machine().lower())
        source: Mapping[str, str] = self.spec["micromamba"][f"{system}-{machine}"]
        return source

    def micromamba(self, verb: str, prefix: Path | str, *arguments: str) -> list[str]:
        """The command. It reads no settings of the image's, and takes conda-forge by default."""
        source = self._micromamba_source
        program = self._program("micromamba", source, {})
        settings = f"channels: [{source['channel']!r}]\nremote_connect_timeout_secs: 8\n"
        settings += "remote_max_retries: 2\nremote_backoff_factor: 1\n"
        settings += f"pkgs_dirs: [{str(self.cache / 'conda' / 'pkgs')!r}]\n"
        command = [str(program), verb, "--yes", "--prefix", str(prefix)]
        command += ["--rc-file", self.write("condarc.yml", settings)]
        return [*command, "--root-prefix", str(self.cache / "conda"), *arguments]

    def extra_pip(self) -> list[str]:
        """EXTRA_PIP_PACKAGES as arguments. URLs may hold tokens, so they go in a file."""
        lines, flags = [], []
        words = iter(self.spec["extra_pip"])
        for word in words:
            if word in _URL_FLAGS:
                lines.append(f"{word} {next(words, '')}")
            elif word in _VALUE_FLAGS:
                flags += [word, next(words, "")]
            elif word == "@" and lines:
                lines[-1] += f" @ {next(words, '')}"
            elif not word.startswith("-") or word.partition("=")[0] in _URL_FLAGS:
                lines.append(word)
            elif word not in ("-e", "--editable", *_IDLE_FLAGS):
                flags.append(word)
        return [*flags, "-r", self.write("extra.txt", "\n".join(lines))]

    def extra_conda(self, *more: str) -> list[str]:
        """EXTRA_CONDA_PACKAGES as arguments, with channels in a file for the same reason."""
        channels, specs, flags = [], list(more), []
        words = iter(self.spec["extra_conda"])
        for word in words:
            if word in ("-c", "--channel") or word.startswith("--channel="):
                channels.append(word.partition("=")[2] or next(words, ""))
            elif not word.startswith("-"):
                specs.append(word)
            elif word not in ("-y", "--yes"):
                flags.append(word)
        channels.append(self._micromamba_source["channel"])
        text = f"channels: {channels!r}\ndependencies: {specs!r}\n"
        return [*flags, "--file", self.write("extra.yml", text)]
