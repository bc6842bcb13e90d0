"""Set `advise` against a sweep of flags with the engine's own benchmark."""
