"""Which tokens run in each step, and which pages and slots they use. Plain Python with no arrays. Internal."""

from .buckets import Buckets
from .scheduler import Limits, Plan, Row, Scheduler, Sequence

__all__ = ["Buckets", "Limits", "Plan", "Row", "Scheduler", "Sequence"]
