"""The kernels and a real model on two Arm processors, under qemu."""

import json
import os
import subprocess

import numpy as np
import pytest

import pipelines
from tests.support import CACHE, ROOT, SMOL, reference

pytestmark = pytest.mark.emulated
MACHINE = CACHE / "arm"
PROCESSORS = {"neoverse-n1": "neoverse-n1", "ampere1": "max,sve=off,pauth=off"}
"""With the nearest that qemu has. The first has `sdot`, and the second i8mm too."""
GENERATE = """
import json, sys, pipelines
model = pipelines.load(sys.argv[1], quantization_encoding=sys.argv[2])
completion = model.generate(json.loads(sys.argv[3]), max_new_tokens=8, echo=True, logprobs=0)
print(json.dumps([completion.token_ids, completion.logprobs.token_logprobs[1:]]))
"""


def python(processor, *arguments):
    # Importing MAX here has set variables that point at this machine's libraries.
    environment = {name: value for name, value in os.environ.items() if "site-packages/modular" not in value}
    environment |= {"QEMU_CPU": PROCESSORS[processor], "QEMU_LD_PREFIX": str(MACHINE / processor)}
    environment["HF_HUB_OFFLINE"] = "1"
    command = [MACHINE / "bin" / "python", *arguments]
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-5000:] + ended.stderr[-5000:]
    return ended.stdout


def test_the_kernels():
    """This processor takes `sdot` for up to two rows, and i8mm for more."""
    python("ampere1", "-m", "pytest", "-q", "-o", "faulthandler_timeout=0", "-k", "not threads", "tests/kernels")


def generate(processor, encoding, ids, folder):
    """From a bundle that was exported here, as a user's would be: the other machine compiles its graphs again."""
    pipelines.export(SMOL, folder / "bundle", quantization_encoding=encoding)
    return json.loads(python(processor, "-c", GENERATE, folder / "bundle", encoding, json.dumps(ids)))


def test_a_real_model_matches_transformers(tmp_path):
    ids = reference.prose_ids(SMOL, 40)
    tokens, logprobs = generate("ampere1", "auto", ids, tmp_path)
    assert tokens == reference.generate(SMOL, ids, max_new_tokens=8)
    reference.assert_close(logprobs, reference.logprobs(SMOL, ids + tokens))


def test_a_quantized_one_is_as_near_as_on_this_processor(tmp_path):
    ids = reference.prose_ids(SMOL, 40)
    tokens, logprobs = generate("neoverse-n1", "q8_0", ids, tmp_path)
    exact = reference.logprobs(SMOL, ids + tokens)
    here = reference.echoed(pipelines.load(SMOL, quantization_encoding="q8_0"), ids + tokens)
    assert np.abs(logprobs - exact).mean() < 1.5 * np.abs(here - exact).mean()
