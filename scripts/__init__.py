"""The `headrace` command. Its flags are public; these modules are internal."""
