"""`narrowbench advise`."""
