"""Step four: put an op's rules into torch's dispatcher, and take them out again."""
