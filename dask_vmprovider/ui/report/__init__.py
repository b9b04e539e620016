"""What a cluster did, as JSON and as one HTML page."""

from dask_vmprovider.ui.report.document import Report
from dask_vmprovider.ui.report.gather import of_record, of_session

__all__ = ["Report", "of_record", "of_session"]
