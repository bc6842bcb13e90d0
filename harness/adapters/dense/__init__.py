"""W8A8 and INT4 products, and fused casts: one module for each vendor."""
