"""The operations of `backend.py`, three times: in plain JAX, in Pallas for GPUs, and as native code for CPUs."""
