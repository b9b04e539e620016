"""Strict stand-ins for the clouds, reached through the real SDKs over HTTP."""

import importlib

KINDS = ("ec2", "gce", "azure")


def make_cloud(kind, **settings):
    """A test cloud, to be used as a context manager. Importing one never loads another."""
    return importlib.import_module(f"tests.clouds.{kind}").create(**settings)
