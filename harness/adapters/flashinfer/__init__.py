"""FlashInfer's kernels, and what the engines need in order to run them."""
