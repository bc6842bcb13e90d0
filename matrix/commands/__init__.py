"""One module for each command. They take plain values, and know nothing of typer."""
