"""Timing kernels on recorded calls, and the table of winners that later calls look up."""
