"""What can be run: vendors, locks, suites, models, and the user's own files."""
