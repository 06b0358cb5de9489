"""How much a model with recurrent state has to compute again, on the stand-in model."""

import pytest

from kvcache import snapshot
from kvcache.params import Capacity, KVCacheParams, PageSpec, SlotSpec
from pipelines.engine.engine import Engine
from pipelines.models.capacity import usual_capacity
from tests.support.stand_in import StandIn, drive, request, words

BODY = ("full", "recurrent")


class Hybrid:
    def __init__(self, tokenizer, body=BODY, slots=20):
        self._make = lambda **options: Engine(StandIn(tokenizer, 400, body=body, slots=slots, **options))
        self.engine = self._make()
        self.cache = self.engine.model.cache

    def ask(self, *prompts, new=1, **options):
        """The first reply, and how many tokens were computed for the prompts. All must be as without a cache."""
        passes, requests = self.engine.model.passes, [request(prompt, new, **options) for prompt in prompts]
        passes.clear()
        replies = drive(self.engine, [(0, each) for each in requests])
        for each in requests:
            alone = drive(self._make(prefix_cache=False), [(0, each)])[each]
            assert (replies[each].token_ids, replies[each].scored) == (alone.token_ids, alone.scored)
        return replies[requests[0]].token_ids, sum(passes) - len(prompts) * (new - 1)


def test_a_second_turn_computes_only_its_new_tokens(tokenizer):
    hybrid, first = Hybrid(tokenizer), words(700, 0)
    reply, computed = hybrid.ask(first, new=90)
    assert computed == 700
    assert hybrid.ask(first + reply + words(30, 1))[1] == 1 + 30


def test_a_turn_that_spells_the_last_reply_differently_repeats_little(tokenizer):
    """As when a template opens the reasoning in a prompt, and drops it from the history."""
    hybrid, question = Hybrid(tokenizer), words(1000, 0)
    hybrid.ask([*question, 3, 3, 3, 3], new=200)
    assert hybrid.ask(question + words(50, 1))[1] == 1000 - 960 + 50


def test_a_long_reply_does_not_push_its_prompt_out(tokenizer):
    hybrid, question = Hybrid(tokenizer, ("window", "recurrent"), slots=4), words(100, 0)
    hybrid.ask([*question, 3, 3], new=1600)
    assert hybrid.ask(question + words(50, 1))[1] == 100 - 64 + 50


@pytest.mark.parametrize("shared", [1, 511, 512, 513, 1023, 1500, 1990, 2047, 2300])
def test_a_prompt_that_parts_midway_repeats_at_most_512(tokenizer, shared):
    """Within the reply too. A third prompt that parts at the same place repeats less than a page."""
    hybrid, first = Hybrid(tokenizer), words(2000, 0)
    text = first + hybrid.ask(first, new=400)[0]
    assert 9 <= hybrid.ask(text[:shared] + [0] * 9)[1] < 9 + 512
    assert hybrid.ask(text[:shared] + [1] * 9)[1] == 9 + shared % 32


def test_samples_and_echoes_of_one_prompt_compute_it_once(tokenizer):
    hybrid, prompt = Hybrid(tokenizer), words(700, 0)
    assert hybrid.ask(*[prompt] * 4, new=5, temperature=1.0, seed="1")[1] == 700 + 3
    assert hybrid.ask(prompt, echo=True)[1] == 1


def test_beams_compute_only_the_winner_again(tokenizer):
    hybrid, prompt = Hybrid(tokenizer), words(700, 0)
    hybrid.ask(prompt, new=10, num_beams=3)
    assert sum(hybrid.engine.model.passes) <= 700 + 3 * 9 + 1 + 10


@pytest.mark.parametrize("body", [BODY, ("full", "window", "recurrent"), ("recurrent",)])
def test_a_snapshot_keeps_every_checkpoint(tokenizer, tmp_path, body):
    hybrid, trunk = Hybrid(tokenizer, body), words(1200, 0)
    texts = [prompt + hybrid.ask(prompt, new=9)[0] for prompt in (trunk, trunk[:700] + [0] * 30)]
    snapshot.dump(hybrid.cache, tmp_path / "saved", "stand-in")
    restored = Hybrid(tokenizer, body)
    assert snapshot.load(restored.cache, tmp_path / "saved", "stand-in")[1] == 0
    assert not any(group.pool.in_use for group in restored.cache.groups)
    for prompt in (*texts, trunk, [*trunk[:600], 1], [*trunk[:700], 1]):
        assert restored.ask(prompt, echo=True) == hybrid.ask(prompt, echo=True)


def test_a_snapshot_says_what_found_no_slot(tokenizer, tmp_path):
    hybrid, prompt = Hybrid(tokenizer), words(1200, 0)
    hybrid.ask(prompt)
    snapshot.dump(hybrid.cache, tmp_path / "saved", "stand-in")
    small, cut = Hybrid(tokenizer, slots=2), Hybrid(tokenizer)
    assert snapshot.load(small.cache, tmp_path / "saved", "stand-in") == (1200, 1200 - 1024)
    assert snapshot.load(cut.cache, tmp_path / "saved", "stand-in", 600) == (600, 0)
    assert [each.ask(prompt)[1] for each in (small, cut)] == [1200 - 1024, 1200 - 512]


@pytest.mark.parametrize(("spare", "slots"), [(2**40, 4 * 64 + 16 + 256), (2**33, 16), (2**29, 2)])
def test_slots_stay_within_the_memory(spare, slots):
    params = KVCacheParams(64, PageSpec((0,), 1, 32), (SlotSpec(tuple(range(16)), (2**20,)),))
    capacity = usual_capacity(params, sequence_pages=4096, max_batch_size=64, spare=spare, promised=0)
    assert (capacity.slots, capacity.pages >= 4096) == (slots, True)
    assert params.size_in_bytes(Capacity(0, slots=slots)) < params.size_in_bytes(capacity) <= spare * 3 // 4
