"""From a run that `advise` made to the flags to launch each engine with."""
