"""What every layer of the host uses: errors, paths, the terminal and privacy."""
