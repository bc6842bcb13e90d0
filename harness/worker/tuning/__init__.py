"""The worker of `tune`. The host leads the search, so the search outlives any worker."""
