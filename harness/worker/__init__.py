"""The process in an environment, and its tasks: bench, contract, profile and compile ahead."""
