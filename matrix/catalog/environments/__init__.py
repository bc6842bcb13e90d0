"""The vendors, their pins and locks, and the flags of those that are serving engines."""
