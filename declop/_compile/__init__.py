"""What tracers and compilers need of an op: its fake, a functional variant, and caches that follow its code."""
