"""From a user's options to the cells to measure."""
