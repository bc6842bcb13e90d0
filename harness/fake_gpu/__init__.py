"""A pretended GPU, on which the contract check runs a vendor's Python code."""
