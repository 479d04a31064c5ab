"""A generated comparison of declop with plain PyTorch: `make fuzz`, or `python -m tests.fuzz --help`.

The other tests take features one at a time. This one looks where they meet. A seed gives a `Case` (generate.py): a body
(bodies.py, opinfo.py), wrapped as some kind of op (kinds.py), called on unusual arguments (arguments.py) inside some
nested uses (uses.py). The same body as plain code, inside the same uses, gives the expected values (compare.py). Cases
run in other processes (workers.py), and failures are shrunk and grouped (search.py).

To add a kind or a use, write one decorated function in kinds.py, uses.py or a module of features/. The generator
finds it there.
"""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

from . import features  # noqa: F401 (it registers more kinds and uses)
