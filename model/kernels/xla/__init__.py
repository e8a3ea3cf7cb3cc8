"""Each operation in plain JAX. It is the reference, runs anywhere, and has a gradient."""
