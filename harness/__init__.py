"""The part of narrowbench that runs inside a pinned environment."""
