"""Looking for an input on which a kernel is wrong. The checks `values` and `sizes` are built from these modules.

- `contract` and `domains` work out which inputs the op is meant for.
- `other_values`, `other_arguments` and `other_sizes` derive such inputs from a sample. Each is a `Case`.
- `comparison` runs the kernels and their gradients on a case, and `ties` excuses what has several right answers.
- `shrinking` makes a failing case small.

A new kind of input needs a kernel that only it catches in tests/checking/subtle.py. The kernels in
tests/checking/honest.py must still pass.
"""
