import pytest

from tests.support import GPT2, SMOL
from tests.support.processes import serving, serving_here


@pytest.fixture(scope="module")
def server():
    with serving(SMOL) as running:
        yield running


@pytest.fixture(scope="module")
def gpt2_server():
    with serving_here(GPT2, kv_cache_tokens=512) as running:
        yield running
