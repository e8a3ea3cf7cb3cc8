"""The parameter tree, the int4 format, and how weights are placed on devices."""
