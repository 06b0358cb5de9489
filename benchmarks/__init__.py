"""Times max-pipelines beside its peers. `make bench` runs it; docs/performance.md has the method."""

from pathlib import Path

STORE = Path(__file__).parent.parent / ".bench_cache"
"""Built peers and converted models."""
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
