"""`declop.Fuser`: finding code that computes an op's `forward` in a traced graph, and calling the op there.

The graph is never traced again, so whatever is not replaced stays exactly as Dynamo or export wrote it. Each of its
nodes, and `forward`, is run on fake tensors and written down as *terms*: expressions over ATen ops in one normal form.
Then, for each node:

1. `matching` compares its term with outlines of `forward`, which `patterns` has traced on made-up arguments. That only
   suggests the arguments and fields of a call.
2. `search` traces `forward` on those very arguments and fields, and `matching` compares again, exactly.
3. `region` checks that the matched nodes can be replaced, and `trial_run` that the op's kernels and gradients agree
   with them on random numbers. Then `region` replaces them.
"""
