"""A Compute Engine simulator for Google's own client, whose VMs really run their startup scripts."""

from .errors import STOCK_OUT_CODES
from .service import Compute
from .timeline import Timings

__all__ = ["STOCK_OUT_CODES", "Compute", "Timings"]
