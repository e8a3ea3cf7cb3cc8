"""The compiled programs, one a module. Each has its inputs, how the host packs them, and its body."""
