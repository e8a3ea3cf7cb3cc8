"""Images on the host: where they may come from, how they are decoded, and how each family cuts them into patches."""
