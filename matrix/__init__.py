"""The host side: the matrix, planning, runners and the command line."""
