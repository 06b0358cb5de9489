import pytest

from benchmarks import balance


@pytest.mark.extra_compile
def test_no_op_that_matters_leaves_many_threads_idle():
    """The two smallest models have ops that are too small for so many."""
    found = {case: ops for case, ops in balance.count().items() if not case[0].endswith("M")}
    assert len(found) > 100
    idle = [(case, each) for case, ops in found.items() for each in ops if each.share >= balance.MATTERS]
    assert [(case, each.op.name) for case, each in idle if each.idle > 0.15] == []
