"""Who holds which row: what every partition promises, and each one's law."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedsgd import SettingError
from fedsgd.data.partitions import Partition
from fedsgd.datamodules import Arrays
from fedsgd.engines.randomness import setup_generator

KINDS = st.one_of(
    st.fixed_dictionaries({"partition": st.sampled_from(["iid", "contiguous", "sorted"])}),
    st.fixed_dictionaries({"partition": st.just("shards"), "shards": st.sampled_from([1, 2, 5, 10**12])}),
    st.fixed_dictionaries(
        {"partition": st.just("dirichlet"), "alpha": st.floats(-6, 6).map(lambda power: 10**power)}
    ),
)


def numbered(targets, seed=0, **settings):
    """Rows whose one feature is their place in the data."""
    return Arrays(np.arange(len(targets))[:, None], targets, **settings).source(seed)


def label_counts(owners, labels, agents):
    counts = np.zeros((agents, int(labels.max()) + 1))
    np.add.at(counts, (np.asarray(owners), np.asarray(labels)), 1)
    return counts


@settings(max_examples=200)
@given(
    rows=st.integers(1, 200),
    share=st.floats(0, 1),
    classes=st.sampled_from([1, 2, 7, None]),
    kind=KINDS,
    spread=st.sampled_from([None, 0.5, 3, 1000]),
    seed=st.integers(0, 99),
)
def test_each_row_is_used_once_and_no_agent_is_empty(rows, share, classes, kind, spread, seed):
    random, agents = np.random.default_rng(seed), 1 + round(share * (rows - 1))
    targets, test = np.split(
        random.integers(classes, size=rows + 9) if classes else random.random(rows + 9), [rows]
    )
    chosen = {"agents": agents, "size_spread": spread, **kind}
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        alone = numbered(targets, seed, **chosen)
        dealt = numbered(targets, seed, test_features=np.zeros((9, 1)), test_targets=test, **chosen)
    places = dealt.features[:, 0].long()
    assert sorted(places.tolist()) == [*range(rows)]
    assert dealt.targets.tolist() == targets[places.numpy()].tolist()
    assert (len(dealt.sizes), dealt.sizes.min() > 0) == (agents, True)
    assert all((own.diff() > 0).all() for own in places.split(dealt.sizes.tolist()))
    assert (alone.features.tolist(), alone.sizes.tolist()) == (dealt.features.tolist(), dealt.sizes.tolist())
    assert (alone.test_owners, dealt.test_owners.dtype, len(dealt.test_owners)) == (None, torch.int64, 9)
    assert 0 <= dealt.test_owners.min() <= dealt.test_owners.max() < agents


def test_the_plain_partitions_cut_an_ordering_into_blocks():
    targets = np.random.default_rng(0).integers(4, size=103)
    ranks = {
        "iid": setup_generator(5, "partition").permutation(103),
        "contiguous": np.arange(103),
        "sorted": stats.rankdata(targets, "ordinal") - 1,
    }
    for name, rank in ranks.items():
        assert Partition(name).deal(targets, 7, 5).owners.tolist() == (rank * 7 // 103).tolist()


@pytest.mark.parametrize("alpha", [1e-6, 1e6])
def test_a_million_agents_with_a_row_each(alpha):
    owners = Partition("dirichlet", alpha).deal(np.arange(10**6) % 2, 10**6, 0).owners
    assert (np.bincount(owners, minlength=10**6) == 1).all()


@pytest.mark.parametrize(("alpha", "sizes"), [(1e-6, None), (0.1, None), (3, None), (0.5, [1, 2, 3, 4])])
def test_each_label_is_shared_in_dirichlet_proportions(alpha, sizes):
    """One share of Dirichlet(A·s) is Beta(A·s, A·(1 − s)), of variance s(1 − s)/(A + 1)."""
    labels = np.arange(1000).repeat(400)
    owners = Partition("dirichlet", alpha, sizes=sizes).deal(labels, 4, 0).owners
    found, mean = label_counts(owners, labels, 4) / 400, np.divide(sizes or [2.5] * 4, 10)
    variance = mean * (1 - mean) / (4 * alpha + 1)
    assert (abs(found.mean(1) - mean) < 4 * np.sqrt(variance / 1000)).all()
    assert found.var(1).sum() == pytest.approx(variance.sum(), rel=0.07)
    law = stats.beta(4 * alpha * mean[0], 4 * alpha * (1 - mean[0]))
    for cut in (0.05, 0.25, 0.6):
        assert (found[0] < cut).mean() == pytest.approx(law.cdf(cut), abs=0.05)


def test_a_large_alpha_gives_each_agent_the_pooled_labels():
    labels = np.repeat([0, 1, 2], [1000, 200, 50])
    owners = Partition("dirichlet", 1e6).deal(labels, 10, 0).owners
    assert abs(label_counts(owners, labels, 10) - [100, 20, 5]).max() <= 1


@pytest.mark.parametrize(("bins", "whole"), [(None, False), (None, True), (4, False)])
def test_real_targets_are_shared_by_quantile(bins, whole):
    targets = np.random.default_rng(0).lognormal(20, size=2000)
    deal = Partition("dirichlet", 1e-6, bins).deal(targets.round() if whole else targets, 2, 1)
    by_bin = deal.owners[targets.argsort()].reshape(bins or 10, -1)
    assert (by_bin == by_bin[:, :1]).all()
    assert f"{bins or 10} quantile bins" in deal.notes[0]


def test_shards_are_paired_at_random():
    """Of 200 shards with 20 to a label, an agent's second has the label of its first with chance 19/199."""
    labels = np.arange(1000) % 10
    deals = (Partition("shards").deal(labels, 100, seed) for seed in range(50))
    counts = np.concatenate([label_counts(deal.owners, labels, 100) for deal in deals])
    assert (set(counts.ravel()), set(counts.sum(1))) == ({0, 5, 10}, {10})
    assert (counts.max(1) == 10).mean() == pytest.approx(19 / 199, abs=0.015)


@pytest.mark.parametrize("partition", ["iid", "contiguous", "sorted", "shards"])
@pytest.mark.parametrize(
    ("sizes", "counts"),
    [([0.1, 0.6, 0.3], [6, 36, 18]), ([1, 58, 1], [1, 58, 1]), ([1e-9, 1, 1e-9, 1], [1, 29, 1, 29])],
)
def test_listed_sizes(partition, sizes, counts):
    assert numbered(np.arange(60) % 3, partition=partition, sizes=sizes).sizes.tolist() == counts


def test_spread_sizes_are_log_normal():
    logs = np.log(np.bincount(Partition("contiguous", size_spread=0.8).deal(np.zeros(10**6), 2000, 0).owners))
    assert stats.kstest(logs - logs.mean(), stats.norm(0, 0.8).cdf).pvalue > 0.01


@given(kind=KINDS, spread=st.sampled_from([None, 1]), seed=st.integers(0, 99))
def test_test_rows_follow_their_agents_labels_and_size(kind, spread, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat([0, 1, 2], [300, 90, 30]))
    test = np.repeat([2, 0, 1], [10, 100, 30])
    rows = numbered(
        labels,
        seed,
        test_features=np.zeros((140, 1)),
        test_targets=test,
        agents=6,
        size_spread=spread,
        **kind,
    )
    expected = label_counts(torch.repeat_interleave(rows.sizes), rows.targets, 6) / 3
    assert abs(label_counts(rows.test_owners, test, 6) - expected).max() < 1


@pytest.mark.parametrize("partition", ["contiguous", "sorted"])
def test_a_held_out_row_joins_the_block_that_it_lies_in(partition):
    targets = np.arange(200) + 0.5 if partition == "sorted" else np.zeros(200)
    rows = numbered(targets, agents=4, partition=partition, test_fraction=0.3)
    places = torch.cat([rows.features, rows.test[0]])[:, 0]
    owners = torch.cat([torch.repeat_interleave(rows.sizes), rows.test_owners])
    assert (owners[places.argsort()].diff() >= 0).all()


def test_a_held_out_row_stays_with_its_named_agent():
    rows = numbered(np.zeros(60), agent_ids=list("cab") * 20, test_fraction=0.4)
    assert rows.test_owners.tolist() == ((rows.test[0][:, 0] + 2) % 3).tolist()
    apart = {"agent_ids": list("cab"), "test_features": [[0], [0]], "test_targets": [0, 0]}
    assert numbered(np.zeros(3), **apart).test_owners is None
    assert numbered(np.zeros(3), test_agent_ids=["c", "b"], **apart).test_owners.tolist() == [2, 1]
    with pytest.raises(SettingError, match="agent d, who has no training rows"):
        numbered(np.zeros(3), test_agent_ids=["c", "d"], **apart)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ({"alpha": 0.3}, "alpha needs data.partition dirichlet"),
        ({"partition": "shards", "bins": 3}, "bins needs data.partition dirichlet"),
        ({"partition": "dirichlet", "shards": 2}, "shards needs data.partition shards"),
        ({"partition": "dirichlet", "alpha": 0}, "must be positive"),
        ({"sizes": [1, 2], "size_spread": 1}, "not both"),
        ({"sizes": [1, 0]}, "positive numbers"),
        ({"sizes": [1, 2], "agents": 3}, "lists 2 sizes"),
        ({"agents": 5}, "only 4 training rows"),
        ({"partition": "sorted", "agent_ids": range(4)}, "takes no data.partition"),
        ({"partition": "shards"}, "one label a row"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(chosen, message):
    with pytest.raises(SettingError, match=message):
        numbered(np.eye(4), **chosen)
