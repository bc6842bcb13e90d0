"""`narrowbench estimate`."""
