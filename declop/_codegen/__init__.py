"""Python code that is generated for each op on first use, since the general rules are about ten times slower."""
