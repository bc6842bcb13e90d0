"""What several vendors' adapters share."""
