"""Read a user's shapes, routing counts and tensors."""
