"""What Python's own tools need of an op: `inspect` and `help`, Sphinx, IPython's %autoreload, and cloudpickle."""
