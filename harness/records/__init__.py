"""What passes between the host and a worker, and what is stored. Standard library only."""
