"""Plant single faults in working kernels, and count those that the check catches."""
