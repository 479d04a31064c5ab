"""Ops that take a function.

Such an op is an ordinary one, whose first argument is a `Closure`: code, and the tensors that the code closes over.
So kernels, fakes and derivatives come from the usual rules. This package adds the ways to make a closure from a
Python function (`watched` in eager mode, `capture` and `carrier` when tracing), and the `node` that a graph holds.
"""
