"""The contract check: take each adapter as far towards a GPU as a CPU can go.

The vendor's real Python code runs on CPU tensors, told that a GPU is there. Each kernel launch is
bound to its signature or schema, and then skipped.
"""
