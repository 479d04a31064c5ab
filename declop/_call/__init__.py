"""Step five: the code that is generated for each op, on first use, to construct and to call it."""
