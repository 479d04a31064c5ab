"""Puts an op's rules into torch's dispatcher, and takes them out again."""
