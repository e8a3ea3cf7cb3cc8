"""The back ends that fill the table of `backend.py`, the choice among them, and the checks before their first use."""
