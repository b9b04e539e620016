"""Run a command against a fresh test cloud."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile

from tests.clouds import KINDS, guests, isolation, make_cloud
from tests.clouds.faults import Fault


def parse_arguments(words):
    parser = argparse.ArgumentParser(
        prog="python -m tests.clouds",
        usage="%(prog)s CLOUD [--fault SPEC]... [--guest KIND] [--account KIND] -- COMMAND...",
        description=__doc__,
    )
    parser.add_argument("cloud", choices=KINDS)
    parser.add_argument(
        "--fault", action="append", default=[], type=Fault.parse, help=Fault.parse.__doc__
    )
    parser.add_argument("--guest", choices=guests.KINDS, default="process")
    parser.add_argument("--account", choices=("roomy", "new"), default="roomy")
    split = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:split])
    arguments.command = words[split + 1 :]
    if not arguments.command:
        parser.error("give a command after --")
    return arguments


def main():
    arguments = parse_arguments(sys.argv[1:])
    isolation.install_guard()
    isolation.share_package_cache(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        environ = isolation.isolated(os.environ, folder)
        # So that "python" is the one that has the project, with no environment activated.
        environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + environ["PATH"]
        os.environ.clear()
        os.environ.update(environ)
        with make_cloud(
            arguments.cloud, guests=arguments.guest, account=arguments.account
        ) as cloud:
            cloud.faults += arguments.fault
            process = subprocess.Popen(arguments.command, env={**os.environ, **cloud.environ()})
            # Ctrl-C is for the command, which needs the cloud to clean up.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, lambda *_: process.terminate())
            status = process.wait()
            left = f"vms_left={len(cloud.vms)} other_left={len(cloud.other_left())}"
        breaches = isolation.breaches(folder)
    for breach in breaches:
        print(f"forbidden connection: {breach}", file=sys.stderr)
    print(f"api_calls={len(cloud.calls)} {left}", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(breaches))


if __name__ == "__main__":
    sys.exit(main())
