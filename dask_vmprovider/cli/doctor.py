"""``doctor``."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from dask_vmprovider._support.files import read_bytes
from dask_vmprovider.abilities import Finding
from dask_vmprovider.cli import output
from dask_vmprovider.cli.command import Invocation, agrees, command, json_flag, yes_flag
from dask_vmprovider.errors import ConfigurationError, VMProviderError
from dask_vmprovider.options import yaml_files
from dask_vmprovider.options.sources import NAMESPACE

_REPORT = Path("dask-vm-doctor.json")


@command(creates=True)
@click.option(
    "--write/--no-write",
    default=None,
    help="Whether to save the settings as Dask YAML if all is well. A terminal is asked.",
)
@click.option("--live", is_flag=True, help="Try a real cluster in place of the checks.")
@yes_flag
@json_flag
def doctor(call: Invocation, write: bool | None, live: bool, yes: bool, as_json: bool) -> None:
    """Check that a cluster could start, and say what to fix.

    --live says what it will cost (under 0.10 USD) and asks. It then starts the smallest cluster,
    runs a task, replaces a worker and closes, and writes dask-vm-doctor.json for a bug report.
    """
    if (yes and not live) or (write and live):
        raise click.UsageError("--yes goes with --live, and --write without it.")
    if live:
        return _try_live(call, yes, as_json)
    findings = call.manager.diagnose()
    if as_json:
        output.as_json(findings)
    else:
        _show(findings)
    if not all(finding.passed for finding in findings):
        sys.exit(1)
    settings = _settings(call)
    if settings and write is not False:
        _offer(call.cloud.section, settings, write, may_ask=not as_json and sys.stdin.isatty())
    elif write:
        output.say("There is no setting to save.")
    return None


def _try_live(call: Invocation, yes: bool, as_json: bool) -> None:
    def confirm(quote: str) -> bool:
        output.say(quote)
        return agrees("Start it?", yes)

    if not os.access(_REPORT if _REPORT.exists() else _REPORT.parent, os.W_OK):
        raise ConfigurationError(f"{_REPORT} cannot be written here.", "Run it in another folder.")
    test = call.manager.smoke_test(confirm=confirm)
    if test is None:
        raise VMProviderError("Nothing was started.", "--yes answers for a script.")
    _REPORT.write_text(json.dumps(dataclasses.asdict(test), indent=2) + "\n", encoding="utf-8")
    if as_json:
        output.as_json(test)
    else:
        rows = (("FAILED" if s.error else "ok", s.name, f"{s.seconds:g} s") for s in test.steps)
        output.table((), rows)
        for step in test.steps:
            if step.error:
                output.show(f"\n{step.name}: {step.error}")
    output.say(f"This is saved in {_REPORT}, with no secret, account number or address.")
    if not test.passed:
        sys.exit(1)


def _show(findings: list[Finding]) -> None:
    output.table((), (("ok" if f.passed else "FAILED", f.check, f.detail) for f in findings))
    for finding in findings:
        if not finding.passed and finding.fix:
            output.show(f"\nTo fix {finding.check}: {finding.fix}")


def _settings(call: Invocation) -> dict[str, Any]:
    """Where the checks looked, and the options that were given, but for secrets."""
    declared, aliases = call.options.declarations(), call.options.aliases
    given = {aliases[name].target if name in aliases else name for name in call.given}
    settings = {k: v for k, v in call.options.as_arguments().items() if k in given - {"name"}}
    if secrets := sorted(name for name in given if declared[name].secret):
        output.say(f"These may hold secrets, and are never saved: {', '.join(secrets)}.")
    return {**call.manager.site().location, **settings}


def _offer(section: str, settings: dict[str, Any], write: bool | None, may_ask: bool) -> None:
    folder = Path(os.environ.get("DASK_CONFIG") or Path.home() / ".config" / "dask")
    if folder.suffix or folder.is_file():
        folder = Path.home() / ".config" / "dask"  # Dask reads this one as well
    path = folder / f"{NAMESPACE}-{section}.yaml"
    try:
        whole = yaml_files.load(read_bytes(path)) if path.exists() else {NAMESPACE: {section: {}}}
        saved = {key.replace("-", "_"): each for key, each in whole[NAMESPACE][section].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigurationError(f"{path} holds something else.", "Move it away.") from error
    if saved == saved | settings:
        return output.say(f"{path} already has these settings.")
    whole[NAMESPACE][section] = saved | settings
    if not write:
        output.say(f"\n{yaml_files.dump({NAMESPACE: {section: settings}})}")
        if not may_ask:
            return output.say(f"--write saves this in {path}.")
        if not click.confirm(f"Save this in {path}?", err=True):
            return None
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml_files.dump(whole))
    return output.say(f"Saved in {path}.")
