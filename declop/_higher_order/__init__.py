"""Ops that take a function.

Such an op is an ordinary one, whose first argument is a `Closure`: code, and the tensors that the code closes over.
So kernels, fakes and derivatives come from the usual rules. This package adds the `node` that a graph holds, and the
ways to make a closure: `free_tensors` in eager mode, and `capture` and `dynamo_subgraphs` when tracing.
"""
