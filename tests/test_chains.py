"""The analysis of chains, against reference values, closed forms and brute force."""

import math
from itertools import permutations

import networkx as nx
import numpy as np
import pytest
from helpers import KITE
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.signal import lfilter
from scipy.special import zeta

from fedsgd import SettingError, chains, graphs
from fedsgd.chains import Chain, PartialOrder
from fedsgd.chains.age import age_mixing, distances_from_zero
from fedsgd.samplers import Queue

SEEDS = st.integers(0, 10**6)


def walk(graph, lazy=True):
    return graphs.walk_matrix(graph, walk="lazy" if lazy else "metropolis")


def distance_after(matrix, steps):
    return abs(np.linalg.matrix_power(matrix, steps) - Chain(matrix).stationary).sum(1).max() / 2


def random_chain(seed, reversible):
    random = np.random.default_rng(seed)
    weights = random.random((6, 6)) ** 4 * (random.random((6, 6)) < 0.5) + 0.05 * np.roll(np.eye(6), 1, 1)
    weights[0, 0] += 0.1
    weights = weights + weights.T if reversible else weights
    return weights / weights.sum(1, keepdims=True)


def test_the_reference_walk():
    matrix = walk(KITE, lazy=False)
    assert chains.second_singular_value(matrix) == pytest.approx(2 / 3)
    assert [chains.mixing_time(matrix, epsilon) for epsilon in (0.25, 0.01)] == [3, 11]
    assert chains.longest_hitting_time(matrix) == pytest.approx(12)


def test_the_double_ring_of_the_svm_benchmark():
    matrix = walk(graphs.topology.NAMED["double_ring"](50), lazy=False)
    assert (chains.second_singular_value(matrix), chains.mixing_time(matrix)) == (
        pytest.approx(0.98035, abs=5e-6),
        48,
    )


@given(SEEDS, st.booleans(), st.sampled_from([0.25, 0.01]))
def test_mixing_and_hitting_times_follow_their_definitions(seed, reversible, epsilon):
    matrix = random_chain(seed, reversible)
    law, time = Chain(matrix).stationary, chains.mixing_time(matrix, epsilon)
    np.testing.assert_allclose(law @ matrix, law, rtol=1e-10)
    assert distance_after(matrix, time) <= epsilon < distance_after(matrix, time - 1)
    assert chains.spectral_gap(matrix) == pytest.approx(1 - np.sort(abs(np.linalg.eigvals(matrix)))[-2])
    if reversible:
        lower, upper = chains.mixing_bounds(matrix, epsilon)
        assert lower <= time <= upper
    profile = chains.mixing_of(matrix)
    assert all(
        distance_after(matrix, int(t)) <= d + 1e-12
        for t, d in zip(profile.times, profile.distances, strict=True)
    )
    times = np.array([chains.hitting_times(matrix, target) for target in range(6)]).T
    np.testing.assert_allclose(times, (1 + matrix @ times) * (1 - np.eye(6)), atol=1e-8)
    assert chains.longest_hitting_time(matrix) == pytest.approx(times.max())


@pytest.mark.parametrize(
    "matrix",
    [
        walk(nx.cycle_graph(601), lazy=False),
        walk(nx.grid_2d_graph(24, 25)),
        walk(graphs.topology.NAMED["expander"](600)),
        walk(nx.star_graph(599)),
        (sparse.eye_array(600) + sparse.csr_array(np.roll(np.eye(600), 1, 1))) / 2,
    ],
    ids=["nearly periodic", "grid", "expander", "star", "one-way ring"],
)
def test_large_chains_agree_with_dense_powers(matrix):
    time, dense = chains.mixing_time(matrix), matrix.toarray()
    assert distance_after(dense, time) <= 0.25 < distance_after(dense, time - 1) or time == 1
    assert time <= chains.mixing_bounds(matrix)[1]
    assert chains.spectral_gap(matrix) == pytest.approx(
        1 - np.sort(abs(np.linalg.eigvals(dense)))[-2], rel=1e-6
    )


def test_the_slowest_start_is_found_wherever_it_is_listed():
    """The first states lie in the middle of a path, from where a walk mixes soonest."""
    order = np.roll(np.arange(600), 300)
    dense = walk(nx.path_graph(600)).toarray()[np.ix_(order, order)]
    time = chains.mixing_time(dense)
    assert distance_after(dense, time) <= 0.25 < distance_after(dense, time - 1)


def test_a_ring_of_5000():
    matrix = walk(nx.cycle_graph(5000))
    assert chains.spectral_gap(matrix) == pytest.approx((1 - math.cos(2 * math.pi / 5000)) / 2, rel=1e-6)
    assert chains.longest_hitting_time(matrix) == pytest.approx(2 * 2500**2)
    values, time = np.cos(np.pi * np.arange(5000) / 5000) ** 2, chains.mixing_time(matrix)
    before, after = (abs(np.fft.ifft(values**steps).real - 1 / 5000).sum() / 2 for steps in (time - 1, time))
    assert after <= 0.25 < before


def test_reducible_and_periodic_chains_are_explained():
    assert "states 0 and 2 can never reach each other" in str(
        chains.structure([[1, 0, 0], [0.5, 0, 0.5], [0, 0, 1]])
    )
    leaking = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0.5, 0.5]]
    assert "1 transient states" in str(chains.structure(leaking))
    assert (chains.mixing_time(leaking), chains.longest_hitting_time(leaking)) == (2, math.inf)
    for period, matrix in ((3, np.roll(np.eye(3), 1, 1)), (2, walk(nx.cycle_graph(600), lazy=False))):
        assert f"period {period}" in str(chains.structure(matrix))
        assert (chains.mixing_time(matrix), chains.spectral_gap(matrix)) == (math.inf, 0)
    assert chains.second_singular_value(matrix) == pytest.approx(1)


def test_the_queue_has_its_known_spectrum_and_law():
    chain = Queue.chain(9, 0.2, 0.5)
    assert chains.spectral_gap(chain) == pytest.approx(0.7 - 2 * math.sqrt(0.1) * math.cos(math.pi / 9))
    np.testing.assert_allclose(chain.stationary @ chain.matrix, chain.stationary)
    long = Chain(Queue.chain(2000, 0.5, 0.2).matrix).stationary
    assert (long[-1], long[-200] / long[-1]) == pytest.approx((0.6, 0.4**199), rel=1e-9, abs=0)


def test_very_rare_states():
    chain = Queue.chain(100, 0.2, 0.3)
    climbs = chain.stationary.cumsum()[:-1] / (0.2 * chain.stationary[:-1])
    assert chains.hitting_times(chain.matrix, 99)[0] == pytest.approx(climbs.sum(), rel=1e-9)
    matrix = 0.3 * np.eye(200, k=2) + 0.1 * np.eye(200, k=-1)
    matrix += np.diag(1 - matrix.sum(1))
    law = Chain(matrix).stationary
    np.testing.assert_allclose(law @ matrix, law, rtol=1e-9)
    assert 0 < law[0] < 1e-100


def test_the_age_chain_mixes_algebraically():
    """Against the chain itself, on more ages than it can reach."""
    power, ages = 2.5, np.arange(1.0, 401)
    law, onward = ages**-power / zeta(power), (ages / (ages + 1)) ** power
    matrix = np.diag(onward[:-1], 1)
    matrix[:, 0] = 1 - matrix.sum(1)

    def distances(steps):
        return (abs(np.linalg.matrix_power(matrix, steps) - law).sum(1) + 1 - law.sum()) / 2

    found = distances_from_zero(power, 4001)
    assert [found[steps] for steps in (0, 1, 30)] == pytest.approx(
        [distances(steps)[0] for steps in (0, 1, 30)]
    )
    assert found[4000] == pytest.approx(4000 ** (1 - power) / ((power - 1) * zeta(power)), rel=0.35)
    profile, seen = age_mixing(power), np.linalg.matrix_power(matrix, 150)[0]
    for steps, promised in zip(profile.times[:25], profile.distances[:25], strict=True):
        assert seen @ distances(int(steps)) <= promised


def test_estimates_from_one_path():
    random = np.random.default_rng(0)
    flips = (random.random(400_000) < 0.02).cumsum() % 2
    assert chains.estimate_mixing_time(flips) == pytest.approx(math.log(2 * math.sqrt(2)) / 0.04, rel=0.1)
    series = lfilter([1], [1, -0.8], random.normal(size=400_000))
    assert chains.autocorrelation_time(series) == pytest.approx(1.8 / 0.2, rel=0.2)


def test_the_reference_ranking_chain():
    order = PartialOrder([1, 2, 3, 4], [(1, 3), (2, 3), (2, 4)])
    rankings, matrix = order.transition()
    assert (order.count(), len(rankings), order.precedence()[0, 1]) == (5, 5, pytest.approx(0.4))
    assert 1 - chains.spectral_gap(matrix) == pytest.approx(0.861681, abs=5e-7)
    assert [chains.mixing_time(matrix, epsilon) for epsilon in (0.25, 0.01)] == [8, 30]


def test_the_ranking_chain_without_preferences():
    _, matrix = PartialOrder(range(5), []).transition()
    assert chains.spectral_gap(matrix) == pytest.approx((1 - math.cos(math.pi / 5)) / 4)
    assert chains.mixing_time(matrix) <= chains.wilson_bound(5)


@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.integers(0, 5)).filter(lambda pair: pair[0] < pair[1]), max_size=7
    )
)
def test_precedence_is_what_enumeration_gives(pairs):
    places = np.array([p for p in permutations(range(6)) if all(p[a] < p[b] for a, b in pairs)])
    order = PartialOrder(range(6), pairs)
    assert order.count() == len(places)
    np.testing.assert_allclose(order.precedence(), (places[:, :, None] < places[:, None]).mean(0), atol=1e-14)


def test_a_cycle_is_shown():
    with pytest.raises(SettingError, match=r"(b > c > d > b|c > d > b > c|d > b > c > d)"):
        PartialOrder("abcd", ["ab", "bc", "cd", "db"])
