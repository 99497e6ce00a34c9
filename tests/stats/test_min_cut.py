from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.csgraph import maximum_flow

from svgenes.methods.graph._min_cut import Network, best_set


def random_weights(rng, n_nodes, degree):
    upper = np.triu(rng.integers(1, 20, (n_nodes, n_nodes)) * (rng.random((n_nodes, n_nodes)) < degree / n_nodes), 1)
    return sparse.csr_array(upper + upper.T)


@given(st.integers(0, 10**6), st.integers(1, 300), st.sampled_from([2, 20, 200]))
def test_cut_equals_scipys_maximum_flow(seed, n_nodes, largest):
    rng = np.random.default_rng(seed)
    weights, gains = random_weights(rng, n_nodes, 4), rng.integers(-largest, largest + 1, n_nodes)
    network = Network.of(weights)
    chosen = best_set(network.starts, network.heads, network.reverse, gains.copy(), weights.data.astype(np.int32))
    whole = np.pad(weights.toarray(), (0, 2)).astype(np.int32)
    whole[-2, :-2], whole[:-2, -1] = np.maximum(gains, 0), np.maximum(-gains, 0)
    flow = maximum_flow(sparse.csr_array(whole), n_nodes, n_nodes + 1).flow_value
    assert whole[np.r_[chosen, True, False]][:, ~np.r_[chosen, True, False]].sum() == flow


@given(st.integers(0, 10**6), st.integers(2, 4))
def test_no_expansion_improves_the_labels(seed, n_labels):
    rng = np.random.default_rng(seed)
    network, costs = Network.of(random_weights(rng, 8, 3)), rng.integers(-30, 30, (n_labels, 8))
    steps = np.abs(np.arange(n_labels) - np.arange(n_labels)[:, None])
    boundary = 3 * (1 + steps) * (steps > 0)

    def energies(rows):
        return costs[rows, np.arange(8)].sum(1) + boundary[rows[:, network.tails], rows[:, network.heads]].sum(1) / 2

    labels = network.expand_labels(costs, np.arange(8, dtype=np.uint32), boundary, 0)[0]
    subsets = np.array(list(product([False, True], repeat=8)))
    assert min(energies(np.where(subsets, label, labels)).min() for label in range(n_labels)) == energies(labels[None])
