"""What every call needs below autograd: the operator, the choice of its kernel, and the run of that kernel."""
