"""GGUF files, read as the checkpoint that they were converted from."""
