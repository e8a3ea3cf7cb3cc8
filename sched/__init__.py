"""Which tokens run in each step, and which pages and slots they use. Plain Python with no arrays. Internal."""

from .buckets import Buckets
from .plan import Limits, Plan, Row, Sequence
from .scheduler import Scheduler

__all__ = ["Buckets", "Limits", "Plan", "Row", "Scheduler", "Sequence"]
