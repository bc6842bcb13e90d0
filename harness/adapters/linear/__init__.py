"""Dense layers with 8-bit or INT4 weights, as an engine builds them under its flag."""
