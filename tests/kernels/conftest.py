import hashlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
from max import driver, engine

from architectures.fingerprint import source_fingerprint
from pipelines.models.batcher import NO_ADAPTERS
from pipelines.models.cpu import Helpers
from pipelines.system.atomic import staged_file
from pipelines.system.processor import processor
from tests.kernels import graphs
from tests.support import CACHE, ROOT

OLDER = ["x86-64-v3", "x86-64-v2"] if platform.machine() == "x86_64" else []
PRETENDED = [int(count) for count in os.environ.get("KERNEL_THREADS", "").split()]
"""Thread counts for a process that has been given more cores than there are."""
WRITES_FIRST_INPUT = {"store", *graphs.ATTENTIONS, *graphs.RECURRENT}


def compiled(target):
    identity = source_fingerprint(), Path(graphs.__file__).read_text(), target, processor()[0], sorted(processor()[1])
    path = CACHE / f"kernels-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.mef"
    CACHE.mkdir(exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with staged_file(path) as staging:
                command = [sys.executable, "-m", graphs.__name__, target, staging]
                subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return path


@pytest.fixture(scope="package", params=["host", *(pytest.param(each, marks=pytest.mark.slow) for each in OLDER)])
def call(request):
    """Runs a kernel on one thread and on several, which must give the same bits. No work is too small to share."""
    models = engine.InferenceSession(devices=[driver.CPU()]).init_all(engine.read(compiled(request.param)))
    pools = {threads: Helpers(models, threads, grain=1) for threads in (1, 2, *PRETENDED)}

    def run(name, shape, *inputs, runs=NO_ADAPTERS):
        adapters = [runs, np.array([inputs[1].ctypes.data])] if name.startswith(("linear", "joined", "stops")) else []
        buffers = [*map(driver.Buffer.from_dlpack, [np.zeros(shape, np.float32), *inputs, *adapters])]
        written = inputs[0] if name in WRITES_FIRST_INPUT else np.zeros(0)
        before, first = written.copy(), None
        for threads, helpers in pools.items():
            written[:] = before
            results = [each.to_numpy() for each in helpers.execute(models[name], *buffers, helpers.memory)]
            bits = [each.tobytes() for each in (*results, written)]
            first = first or bits
            is_same = bits == first
            assert is_same, f"{threads} threads give other bits than one"
        return results[0] if len(results) == 1 else results

    yield run
    assert [pools[threads].join() for threads in PRETENDED] == PRETENDED
