"""``doctor``."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import click
import yaml

from dask_vmprovider import store
from dask_vmprovider.abilities import Finding, Helpdesk
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import command, json_flag
from dask_vmprovider.errors import ConfigurationError
from dask_vmprovider.manage.account import Account
from dask_vmprovider.options.sources import NAMESPACE


@command(creates=True)
@click.option(
    "--write/--no-write",
    default=None,
    help="Whether to save the settings as Dask YAML if all is well. A terminal is asked.",
)
@json_flag
def doctor(account: Account, write: bool | None, as_json: bool) -> None:
    """Check that a cluster could start, and say what to fix."""
    provider = account.provider()
    if isinstance(provider, Helpdesk):
        findings = [*provider.diagnose(), _records()]
    else:
        findings = [Finding("cloud", True, "A local cluster needs no account."), _records()]
    if as_json:
        output.as_json(findings)
    else:
        _show(findings)
    if not all(finding.passed for finding in findings):
        sys.exit(1)
    settings = _settings(account)
    if settings and write is not False:
        _offer(account.cloud.section, settings, write, may_ask=not as_json and sys.stdin.isatty())
    elif write:
        output.say("There is no setting to save.")


def _records() -> Finding:
    try:
        folder = store.state_folder("clusters")
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written")
    except OSError as error:
        return Finding("records", False, str(error), "Set DASK_VM_HOME to a folder of yours.")
    return Finding("records", True, f"They are kept in {folder}.")


def _show(findings: list[Finding]) -> None:
    output.table((), (("ok" if f.passed else "FAILED", f.check, f.detail) for f in findings))
    for finding in findings:
        if not finding.passed and finding.fix:
            output.show(f"\nTo fix {finding.check}: {finding.fix}")


def _settings(account: Account) -> dict[str, Any]:
    """Where the checks looked, and the options that were given, but for secrets."""
    declared, aliases = account.options.declarations(), account.options.aliases
    given = {aliases[name].target if name in aliases else name for name in account.given}
    settings = {k: v for k, v in account.options.as_arguments().items() if k in given - {"name"}}
    if secrets := sorted(name for name in given if declared[name].secret):
        output.say(f"These may hold secrets, and are never saved: {', '.join(secrets)}.")
    return {**account.provider().site().location, **settings}


def _offer(section: str, settings: dict[str, Any], write: bool | None, may_ask: bool) -> None:
    folder = Path(os.environ.get("DASK_CONFIG") or Path.home() / ".config" / "dask")
    if folder.suffix or folder.is_file():
        folder = Path.home() / ".config" / "dask"  # Dask reads this one as well
    path = folder / f"{NAMESPACE}-{section}.yaml"
    try:
        whole = yaml.safe_load(path.read_text()) if path.exists() else {NAMESPACE: {section: {}}}
        saved = {key.replace("-", "_"): each for key, each in whole[NAMESPACE][section].items()}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise ConfigurationError(f"{path} holds something else.", "Move it away.") from error
    if saved == saved | settings:
        return output.say(f"{path} already has these settings.")
    whole[NAMESPACE][section] = saved | settings
    if not write:
        output.say(f"\n{yaml.safe_dump({NAMESPACE: {section: settings}})}")
        if not may_ask:
            return output.say(f"--write saves this in {path}.")
        if not click.confirm(f"Save this in {path}?", err=True):
            return None
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(whole))
    return output.say(f"Saved in {path}.")
