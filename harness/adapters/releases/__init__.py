"""How a vendor's releases differ: one module for each vendor whose calls have changed.

Adapters ask here, and never look at a version or probe a module themselves.
"""
