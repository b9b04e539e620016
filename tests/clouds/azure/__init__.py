"""Azure Resource Manager, with its compute, network, identity and role services."""

from tests.clouds.azure.cloud import AzureCloud


def create(**settings):
    return AzureCloud(**settings)
