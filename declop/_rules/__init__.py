"""Step three: what an op does at each dispatch key, from the methods that were written or derived from `forward`."""
