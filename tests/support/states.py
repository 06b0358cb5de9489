"""Stand-ins for a model's layers, one of each kind of state. What they give depends on all that they read."""

import numpy as np

from architectures.layers.layout import lay_out_cache
from architectures.layers.specs import Attention, Recurrent
from kvcache.groups import FREED, PageGroup
from kvcache.manager import KVCacheManager
from kvcache.params import PAGE_SIZE, Capacity, pages_for

WINDOW = 20
_HEAD = {"heads": 1, "kv_heads": 1, "head_dim": 1, "scale": 1.0}
LAYERS = {
    "full": Attention(**_HEAD),
    "window": Attention(**_HEAD, window=WINDOW),
    "recurrent": Recurrent(rule="convolution", channels=1, taps=2),
}
BODIES = [("full",), ("window",), ("full", "window"), ("full", "recurrent"), ("full", "window", "recurrent")]


def make_cache(body, pages, *, window_pages=None, slots=6, prefix_cache=True):
    params = lay_out_cache({name: LAYERS[name] for name in body}, hidden_size=1).params
    return KVCacheManager(params, Capacity(pages, window_pages, slots), prefix_cache=prefix_cache)


def _folded(state, token):
    return (int(state) * 31 + token + 1) % 9973


def expected(body, tokens):
    """What `run_token` reads for the last of these tokens."""
    state = 0
    for token in tokens:
        state = _folded(state, token)
    seen = {"full": tokens, "window": tokens[-WINDOW:], "recurrent": [state]}
    return tuple(value for name in body for value in seen[name])


def read_keys(group, table, start, end):
    assert FREED not in table[start // PAGE_SIZE : (end - 1) // PAGE_SIZE + 1]
    pages = [group.layout.read("keys", page)[0, 0, :, 0] for page in table[start // PAGE_SIZE : pages_for(end)]]
    return np.concatenate(pages)[start % PAGE_SIZE :][: end - start].astype(int).tolist()


def run_token(cache, tables, position, token, save=-1):
    """Writes a token into each group, as the kernels would, and returns all that its layers then see."""
    seen = []
    for spec, group, table in zip(cache.params.groups, cache.groups, tables, strict=True):
        if not spec.layers:
            continue
        if isinstance(group, PageGroup):
            number, slot = divmod(position, PAGE_SIZE)
            group.layout.write("keys", table[number], slice(slot, slot + 1), token)
            seen += read_keys(group, table, max(position + 1 - spec.window, 0) if spec.window else 0, position + 1)
        else:
            group.storage[table[0]] = _folded(group.storage[table[0], 0, 0], token)
            seen.append(int(group.storage[table[0], 0, 0]))
            if save >= 0:
                group.storage[save] = group.storage[table[0]]
    return tuple(seen)
