import pytest

from dataprocessing.tokenizer import Tokenizer
from tests.support.checkpoints import byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    byte_tokenizer().save(str(path))
    return Tokenizer(path, {})
