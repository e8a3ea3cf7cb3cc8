"""`headrace bench`: one module a benchmark."""
