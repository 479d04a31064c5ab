"""One of the two processes: python -m tests.distributed.rank RANK FOLDER CASE..."""

import datetime
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from . import cases

if __name__ == "__main__":
    rank, folder, names = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
    mesh, report = init_device_mesh("cpu", (2,)), {}
    for name in names:
        torch.manual_seed(0)
        try:
            getattr(cases, f"case_{name}")(mesh)
            report[name] = "passed"
        except BaseException:
            report[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(report))
        torch.compiler.reset()
    dist.barrier()
    os._exit(0)  # gloo's threads may abort an orderly shutdown
