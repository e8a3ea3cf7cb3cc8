"""What every layer needs and is no part of the model: errors, files on disk and child processes."""
