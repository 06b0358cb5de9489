"""What the tests share: checkpoints, references and processes."""

import logging
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
CACHE = ROOT / ".test_cache"
"""Kept between runs, since each compile takes half a minute."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
FLAN = "google/flan-t5-small"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHIA = "EleutherAI/pythia-160m"
MODERNBERT = "answerdotai/ModernBERT-base"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def our_warnings(caplog):
    return [
        record.message for record in caplog.records if (record.name, record.levelno) == ("pipelines", logging.WARNING)
    ]
