"""Read a model's layers and their formats from its Hugging Face config files."""
