"""Requests that are made while earlier ones run."""

import itertools
import threading
import time

import pytest

import pipelines
from pipelines.library.tokenizing import made_beside


@pytest.mark.parametrize("count", [0, 1, 64, 65, 1000])
def test_the_order_is_kept_and_later_items_are_made_on_another_thread(count):
    made = list(made_beside(lambda item: (item, threading.current_thread()), iter(range(count))))
    assert [item for item, _ in made] == list(range(count))
    assert [thread is threading.current_thread() for _, thread in made] == [item < 64 for item in range(count)]


def test_a_late_error_does_not_wait_for_its_turn():
    failing = threading.Event()

    def make(item):
        if item == 5000:
            failing.set()
            raise ValueError(item)

    requests = made_beside(make, range(10000))
    with pytest.raises(ValueError, match="5000"):
        for _ in itertools.islice(requests, 4000):
            assert failing.wait(60)
            time.sleep(0.001)


def test_a_bad_text_fails_its_call_and_no_other(minilm):
    with pytest.raises(pipelines.PipelinesError, match="expected text"):
        minilm.embed(["Größe"] * 300 + [None])
    assert minilm.embed(["Größe"] * 300).tolist() == [minilm.embed("Größe").tolist()] * 300
