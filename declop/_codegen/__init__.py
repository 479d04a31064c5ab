"""Python code that is generated for each op on first use, since the general rules are about ten times slower.

Each decision is made once, and is then both interpreted by a general rule and printed here:

- Whether a call may skip the dispatcher: `fast_path`, interpreted by `autograd_kernel`, printed by `cached_dispatch`.
- Which kernel runs: `kernels` and `forcing`, interpreted by `backend_kernel`, printed by `choose_kernel`.
- Which backward kernel runs: the same, interpreted by `written_backward`, printed by `choose_backward`.
- What a node saves: `plan`, interpreted by `saved_tensors`, printed by `function_forward`.
- The gradients of a bare `forward`: `plan`, interpreted by `derived`, printed by `recompute`.
- What `backward` may return: `check_grads`, printed by `accept_grads`.
"""
