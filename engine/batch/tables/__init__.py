"""A finished job as a table: the input's rows, with the results beside them."""
