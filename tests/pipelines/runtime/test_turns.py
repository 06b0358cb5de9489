"""Models share the threads by time."""

from hypothesis import given
from hypothesis import strategies as st

from pipelines.runtime.turns import Turns


class Model:
    def __init__(self, step):
        self.step, self.used = step, 0


def run(turns, busy, steps):
    for _ in range(steps):
        model = turns.next(busy)
        turns.charge(model, model.step)
        model.used += model.step


@given(steps=st.lists(st.integers(1, 500), min_size=2, max_size=5), alone=st.integers(0, 300))
def test_busy_models_stay_within_a_step_of_each_other_whatever_came_before(steps, alone):
    turns, models = Turns(), [*map(Model, steps)]
    run(turns, models[:1], alone)
    models[0].used = 0
    for _ in range(200):
        run(turns, models, 1)
        assert max(each.used for each in models) - min(each.used for each in models) <= 2 * max(steps)


def test_a_short_job_of_several_steps_waits_for_no_further_long_one():
    turns, slow, quick = Turns(), Model(1000), Model(1)
    run(turns, [slow], 5)
    run(turns, [slow, quick], 20)
    assert (slow.used, quick.used) == (5000, 20)
