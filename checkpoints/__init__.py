"""Finds, checks and reads model files. Internal: its names may change in any release."""
