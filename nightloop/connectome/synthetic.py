"""A graph that is made up, for trying things offline and for benchmarks."""

import numpy as np

from nightloop.connectome.about import SYNTHETIC
from nightloop.connectome.graph import ROLES, Array, Graph
from nightloop.models.specs.frame import WIRING

PN_PER_KC, MBON_PER_KC = 6, 20


def synthetic(neurons: int = WIRING["neurons"].default, edges: int = WIRING["edges"].default, seed: int = 0) -> Graph:
    """Log-normal degrees and counts, a third inhibitory, and the larva's shares of ports and mushroom body."""
    rng, scale = np.random.default_rng(seed), neurons / WIRING["neurons"].default
    cells = [
        max(1, round(scale * count)) for count in (*WIRING["mushroom_cells"].default, 1, *WIRING["port_cells"].default)
    ]
    pn, kc, mbon, apl, inputs, outputs, _ = np.split(rng.permutation(neurons), np.cumsum(cells))
    role = np.zeros(neurons, np.int8)
    for name, own in zip(ROLES[1:], (pn, kc, mbon, apl), strict=True):
        role[own] = ROLES.index(name)
    pathway = [
        kc.repeat(PN_PER_KC) * neurons + rng.choice(pn, len(kc) * PN_PER_KC),
        rng.choice(mbon, len(kc) * MBON_PER_KC) * neurons + kc.repeat(MBON_PER_KC),
        kc * neurons + apl[0],
    ]
    keys = _distinct(np.concatenate(pathway))[:edges]
    reach = rng.lognormal(0, 1, (2, neurons))
    reach[:, kc] = reach[:, kc] / 10
    while missing := edges - len(keys):
        post, pre = (
            rng.permutation(np.arange(neurons).repeat(rng.multinomial(missing, own / own.sum()))) for own in reach
        )
        keys = _distinct(np.concatenate([keys, (post * neurons + pre)[pre != post]]))
    sign = rng.choice(np.array([1, -1], np.int8), neurons, p=[0.65, 0.35])
    ids, counts = np.arange(neurons), np.ceil(rng.lognormal(0, 1, edges)).astype(np.float32)
    pre, post = (keys % neurons).astype(np.int32), (keys // neurons).astype(np.int32)
    masks = np.isin(ids, inputs), np.isin(ids, outputs)
    return Graph(pre, post, counts, ids, sign, role, *masks, SYNTHETIC, "assumed: drawn at random", synthetic=True)


def _distinct(keys: Array) -> Array:
    keys.sort(kind="stable")  # all but the new ones are in order already
    return keys[np.diff(keys, prepend=-1) > 0]
