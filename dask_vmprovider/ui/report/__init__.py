"""What a cluster did, as JSON and as one HTML page."""

from dask_vmprovider.ui.report.gather import of_deployment, of_record
from dask_vmprovider.ui.report.model import Report

__all__ = ["Report", "of_deployment", "of_record"]
