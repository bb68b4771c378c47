"""Samplers on their own, in a DataLoader, and the chains and graphs beneath them."""

import networkx as nx
import numpy as np
import pytest
import torch
from helpers import run_on, train
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from fedsgd import SettingError, chains, graphs
from fedsgd.chains import Chain, read_transition
from fedsgd.datamodules import Arrays
from fedsgd.engines import draw, each
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Bernoulli, FullBatch, Markov, MiniBatch, Sequential

CHAIN = np.array([[0.1, 0.6, 0.3, 0], [0.5, 0, 0.25, 0.25], [0, 0, 0.2, 0.8], [1, 0, 0, 0]])
CYCLE = np.roll(np.eye(4), 1, axis=1)


def loaded(sampler, **options):
    dataset = TensorDataset(torch.arange(4))
    return DataLoader(dataset, batch_sampler=sampler.over(dataset, **options))


@pytest.mark.parametrize(
    ("sampler", "passes"),
    [
        (Sequential(3), [[[0, 1, 2]], [[3, 0, 1]]]),
        (FullBatch(), [[[0, 1, 2, 3]]] * 2),
        (Markov(CYCLE, batch_size=2, initial=3), [[[3, 0], [1, 2]]] * 2),
    ],
)
def test_a_dataloader_carries_on_from_pass_to_pass(sampler, passes):
    loader = loaded(sampler)
    assert [[batch.tolist() for (batch,) in loader] for _ in passes] == passes
    assert len(loader) == len(passes[0])


def test_minibatches_are_uniform_with_replacement():
    pairs = [4 * batch[0].item() + batch[1].item() for (batch,) in loaded(MiniBatch(2), batches=1600)]
    assert stats.chisquare(np.bincount(pairs, minlength=16)).pvalue > 1e-3


def test_a_source_moves_on_while_its_batches_are_missing():
    rows = [batch[0] for batch in Bernoulli(0.3, source=Sequential()).over(10**6, batches=1000)]
    assert np.diff(rows).mean() == pytest.approx(1 / 0.3, rel=0.1)


@pytest.mark.parametrize("sampler", [MiniBatch(2), Markov(CHAIN), Bernoulli(1.0, 3)])
def test_a_hand_written_loop_repeats_the_first_run(sampler):
    features, targets = torch.randn(
        4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    ).split([3, 1], 1)
    dataset, model = TensorDataset(features, targets[:, 0]), LinearRegression(features=3)
    result = train(
        model, Arrays(*dataset.tensors), sampler=sampler, optimizer=GradientDescent(lr=0.05), steps=50, seed=3
    )
    optimizer = GradientDescent(model.parameters(), lr=0.05)
    for h, y in DataLoader(dataset, batch_sampler=sampler.over(dataset, batches=50, seed=3)):
        optimizer.zero_grad()
        model.loss(model(h), y).backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=1e-12)


def test_bernoulli_refuses_a_source_whose_weighing_it_would_lose():
    class Halved(MiniBatch):
        def estimate(self, state, feed, draw):
            state, gradient = super().estimate(state, feed, draw)
            return state, gradient._replace(value=gradient.value / 2)

    with pytest.raises(SettingError, match="cannot drop the batches of Halved"):
        Bernoulli(0.5, source=Halved())


def test_a_chain_starts_stationary_and_moves_by_its_matrix():
    chain = Chain(CHAIN)
    law = np.linalg.matrix_power(CHAIN, 500)[0]
    np.testing.assert_allclose(chain.stationary, law)

    def move(number):
        source = draw("test", 0, number)
        state = chain.start(source)
        return 4 * state + chain.advance(state, source)

    counts, expected = (
        np.bincount(run_on("fused", lambda: each(100_000, move))[0], minlength=16),
        (law[:, None] * CHAIN).ravel(),
    )
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], 100_000 * expected[expected > 0]).pvalue > 1e-3


def test_periodic_chains_and_transient_states_are_allowed():
    np.testing.assert_allclose(Chain([[0.5, 0.5, 0], [0, 0, 1], [0, 1, 0]]).stationary, [0, 0.5, 0.5])


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (CHAIN.T, "transpose it"),
        ([[1.5, -0.5], [0, 1]], "entry -0.5"),
        ([[0.5, 0.5]], "square"),
        (np.eye(2), "never reach each other"),
    ],
)
def test_bad_transition_matrices_are_refused(matrix, message):
    with pytest.raises(SettingError, match=message):
        Markov(matrix)


@pytest.mark.parametrize(
    "text",
    [
        "0.9 0.1\n0.25 0.75",
        "\ufeff0.9, 0.1\r\n\r\n.25,7.5e-1\r\n",
        "0,9;0,1\n0,25;0,75\n",
        '# two states\n"0.9"\t"0.1"\n0.25\t0.75\n',
    ],
)
def test_transition_files_as_people_save_them(tmp_path, text):
    (tmp_path / "chain.csv").write_bytes(text.encode())
    assert read_transition("file", tmp_path / "chain.csv").tolist() == [[0.9, 0.1], [0.25, 0.75]]


def test_a_transition_matrix_from_numpys_format(tmp_path):
    np.save(tmp_path / "chain.npy", CHAIN)
    np.testing.assert_allclose(Markov(tmp_path / "chain.npy").chains[0].matrix.toarray(), CHAIN)


@pytest.mark.parametrize(
    ("name", "edges"), [("ring", 7), ("path", 6), ("star", 6), ("grid", 8), ("complete", 21)]
)
def test_named_graphs(name, edges):
    assert graphs.adjacency(name, 7).nnz == 2 * edges
    assert graphs.adjacency(name, 1).nnz == 0
    assert graphs.adjacency(name, 2).toarray().tolist() == [[0, 1], [1, 0]]


def test_numbered_nodes_keep_their_numbers_and_repeated_edges_count_once():
    graph = nx.MultiGraph([(2, 0), (0, 2), (2, 1), (1, 1)])
    assert graphs.adjacency(graph, 3).toarray().tolist() == [[0, 0, 1], [0, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize("agents", [9, 2000])
def test_the_second_singular_value_of_a_ring(agents):
    matrix = graphs.metropolis_weights(graphs.adjacency("ring", agents))
    assert chains.second_singular_value(matrix) == pytest.approx(
        (1 + 2 * np.cos(2 * np.pi / agents)) / 3, abs=1e-12
    )
