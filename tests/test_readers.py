"""Series, preferences and graphs: real files against their references, and files as people save them."""

import gzip

import networkx as nx
import numpy as np
import pytest
from helpers import train

from fedsgd import SettingError, chains, graphs
from fedsgd.cli.main import main
from fedsgd.cooperation import TokenWalk
from fedsgd.datamodules import Comparisons, Preferences, SyntheticLinear, TimeSeries
from fedsgd.models import LinearRegression, Ranking
from fedsgd.optim import MirrorDescent


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.csv"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(
    ("name", "settings", "windows", "coefficients", "error"),
    [
        ("sunspots.csv", {"target": "SUNACTIVITY"}, 307, [14.90715, 1.391805, -0.690287], 275.43632),
        ("co2.csv", {"target": "co2"}, 2179, [0.1225831, 1.083169, -0.083457], 0.2424494),
        ("exchange_rate.txt.gz", {"target": 0}, 7587, [0.000744575, 0.999031], 3.6570546e-05),
        (
            "AirQualityUCI.csv",
            {"target": "T", "missing": -200},
            8958,
            [0.3653205, 1.537839, -0.557661],
            1.3677448,
        ),
    ],
)
def test_the_reference_autoregressions(shared, name, settings, windows, coefficients, error, standardize):
    data = TimeSeries(
        shared / "timeseries" / name, lags=len(coefficients) - 1, standardize=standardize, **settings
    )
    best = train(LinearRegression(), data, steps=1, metrics=["msd"]).summary["optimum"]
    assert len(data.source().targets) == windows
    assert best["autoregression"]["intercept"] == pytest.approx(coefficients[0], rel=1e-6)
    assert best["autoregression"]["coefficients"] == pytest.approx(coefficients[1:], abs=6e-7)
    assert 2 * best["risk"] == pytest.approx(error, rel=2e-7)


def test_sunspots_in_time_order(shared):
    data = TimeSeries(shared / "timeseries" / "sunspots.csv", "SUNACTIVITY", lags=2)
    result = train(LinearRegression(), data, steps=10_000, metrics=["risk"])
    assert "Sequential" in result.title
    assert 2 * result.summary["final"]["risk"] < 1.05 * 275.43632


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("day,level\n1,1.5\n2,2\n3,4\n4,\n5,8\n6,7\n7,3\n", "level"),
        ("\ufeffday,Level \r\n1,1.5\r\n2,2\r\n3,4\r\n4,NA\r\n5,8\r\n6,7\r\n7,3\r\n\r\n,\r\n", "level"),
        ('\n"day";"level, m"\n1;1,5\n2;2\n3;4\n4;-200\n5;8\n6;7\n7;3', "level, m"),
        ("1\t1,5\n2\t2\n3\t4\n4\t?\n5\t8\n6\t7\n7\t3\n", -1),
        (" 1  1.5\n 2  2\n 3  4\n 4  nan\n 5  8\n 6  7\n 7  3\n", "1"),
        (",0\n1,1.5\n2,2\n3,4\n4,\n5,8\n6,7\n7,3\n", -1),
        ("Readings\n\nday,level\n1,1.5\n2,2\n3,4\n4,\n5,8\n6,7\n7,3\n", "level"),
        ("water level\n1.5\n2\n4\n\n8\n7\n3\n", 0),
        ("0,1\n1,1.5\n2,2\n3,4\n4,\n5,8\n6,7\n7,3\n", 1),
    ],
)
@pytest.mark.parametrize("name", ["file.csv", "file.txt.gz"])
def test_windows_never_join_across_a_gap(saved, text, target, name):
    rows = TimeSeries(saved(text, name), target, lags=2, missing=[-200], standardize=False).source()
    assert (rows.features.tolist(), rows.targets.tolist()) == ([[2, 1.5], [7, 8]], [4, 3])


def test_a_series_is_split_in_time_and_scaled_by_its_past(saved):
    path = saved("a,b\n" + "".join(f"{step},{step**2}\n" for step in range(11)))
    rows = TimeSeries(path, "a", columns=["b"], test_fraction=0.2, agents=2).source()
    assert ((rows.targets + 4.5).tolist(), rows.sizes.tolist(), (rows.test[1] + 4.5).tolist()) == (
        [*range(1, 9)],
        [4, 4],
        [9, 10],
    )
    past = np.arange(8.0) ** 2
    np.testing.assert_allclose(rows.test[0][:, 1], (np.array([64, 81]) - past.mean()) / past.std())


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("Readings\n1,2.5\n2,3\n3,4\n", 1, "title above"),
        ("level\n1,5\n2,5\n", "level", "decimal commas"),
        ("day,level\n1,2\n2,high\n", "level", "line 3 .* 'high'"),
        ("day,level\n1,2\n2,inf\n", "level", "line 3"),
        ("day,level\n1,2\n2,3\n", "depth", "no column named 'depth'"),
        ("level,level\n1,2\n2,3\n", "level", "several columns"),
        ("day\tlevel\n1\t1,200\n2\t980\n", "level", "decimals or thousands"),
        ("level\n1\n\n2\n\n3\n", "level", "blank line"),
        ("level\n1\n", "level", "only 1 values"),
        ("", 0, "not a table"),
        ("5,123\n4,5\n6,25\n", -1, "part columns or mark decimals"),
        ("2001 10,5\n2002 11,25\n", -1, "part columns or mark decimals"),
        ("year temp rain\n2001 9 600\n2002   650\n2003 8 700\n", "temp", "line 3 .* lacks a value"),
        ("day,level\n1,2\n2,3\nTotal,5\n", "level", "line 4 .* total"),
    ],
)
def test_a_doubtful_series_is_refused(saved, text, target, message):
    with pytest.raises(SettingError, match=message):
        TimeSeries(saved(text), target).source()


@pytest.mark.parametrize(
    ("name", "pairs", "least", "best"),
    [
        ("shirt.soc", 1650, 0.5920562609, [10, 6, 1, 11, 3]),
        ("skaters.toc", 3912, 0.4715859727, [30, 21, 2, 18, 17]),
        ("cities.soi", 5880, 0.5741788758, [2, 5, 3, 4, 11]),
        ("berkley00017-00000001.toi", 8365, 0.6619232739, [2, 3, 1, 4]),
    ],
)
def test_the_reference_bradley_terry_fits(shared, name, pairs, least, best):
    data = Comparisons(shared / "preferences" / name)
    found = train(Ranking(l2=0.01), data, steps=1, metrics=["msd"]).summary["optimum"]
    assert len(data.source().targets) == pairs
    assert (found["risk"], found["ranking"][:5]) == (pytest.approx(least, abs=1e-10), best)


@pytest.mark.parametrize(
    ("name", "majority", "relations", "rankings"),
    [
        ("shirt.soc", 2 / 3, 38, 2088),
        ("skaters.toc", 2 / 3, 414, 26712),
        ("berkley00017-00000001.toi", 2 / 3, 4, 3),
    ],
)
def test_the_reference_orders(shared, name, majority, relations, rankings):
    order = Preferences(shared / "preferences" / name, majority=majority).order()
    assert (order.before.sum(), order.count()) == (relations, rankings)


@pytest.mark.parametrize("settings", [{}, {"optimizer": MirrorDescent(radius=10)}], ids=["default", "mirror"])
def test_training_recovers_the_best_skaters(shared, settings):
    result = train(Ranking(), Preferences(shared / "preferences" / "skaters.toc"), steps=20_000, **settings)
    assert result.summary["ranking"][:5] == [30, 21, 2, 18, 17]
    assert result.summary["ranking_names"][2] == "Evgeni Plushenko"


def test_the_rankings_of_the_unanimous_order_are_counted(shared):
    pairs, counts = (
        Comparisons(shared / "preferences" / "skaters.toc")
        .source()
        .features[:, 0]
        .unique(dim=0, return_counts=True)
    )
    order = chains.PartialOrder(range(30), pairs[counts == 9].tolist())
    assert (order.before.sum(), order.count()) == (330, 35795092772736)


def test_the_default_step_suits_comparisons_that_say_little(shared):
    data = Comparisons(shared / "preferences" / "berkley00017-00000001.toi")
    excess = train(Ranking(), data, runs=50, metrics=["excess_risk"]).curves["excess_risk"]
    assert excess.iloc[-1] < 0.3 * excess.iloc[0]


def test_a_series_says_when_it_was_not_read_to_its_end(saved):
    result = train(
        LinearRegression(), TimeSeries(saved("".join(f"{step % 7}\n" for step in range(51)))), steps=20
    )
    assert any("only 20 of the 50 rows" in note for note in result.summary["notes"])


def test_an_order_too_loose_to_count_is_sampled():
    """By symmetry, each of the 18 free items is as likely in any of the three gaps around the two others."""
    data = Preferences(pairs=[("a", "b"), *(pair for k in range(9) for pair in ((k, k + 9), (k + 9, k)))])
    law = data.source().law
    shares = dict(zip(map(tuple, law.features[0].tolist()), (190 * law.targets[0]).tolist(), strict=True))
    assert [shares[0, 1], shares[0, 7], shares[1, 7], shares[5, 9]] == pytest.approx(
        [1, 2 / 3, 1 / 3, 1 / 2], abs=0.04
    )


@pytest.mark.parametrize(
    "text",
    [
        "# NUMBER VOTERS: 3\n2: 1,{2,3},4\n1: 4, 1\n",
        "\ufeff# TITLE: x\r\n\r\n1: 4,1\r\n2: 1,{3, 2},4\r\n",
        "Loser;day;Winner\n2;a;1\n3;a;1\n4;b;2\n4;b;3\n;;\n4;c;1\n4;c;1\n1;c;4\n",
    ],
)
def test_preference_files(saved, text):
    order = Preferences(saved(text)).order()
    assert order.transition()[0] == [(0, 1, 2, 3), (0, 2, 1, 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1: 1,2,3\n1: 2,3,1\n1: 3,1,2\n", r"circle: \d > \d > \d > \d\. Raise data.majority"),
        ("# NUMBER VOTERS: 5\n2: 1,2\n", "cut short"),
        ("1: 1,2\n1: 2,{1\n", "line 2"),
        ("1: 1,2,1\n", "twice"),
        ("ann,bo\nbo,cy\n", "heading winner,loser"),
        ("winner,loser\nann,\n", "must be a pair"),
        ("winner,loser\nann,ann\n", "above itself"),
        ("3: 1\n", "compare no two"),
        ("winner,loser\nann,bo\nAnn,cy\n", "look like one"),
    ],
)
def test_doubtful_preferences_are_refused(saved, text, message):
    with pytest.raises(SettingError, match=message):
        Preferences(saved(text)).source()


@pytest.mark.parametrize(
    ("name", "agents", "edges", "value"),
    [
        ("karate.edgelist", 34, 77, 0.9687871776),
        ("power.gml", 4941, 6594, 0.9998807626),
        ("Abilene.gml", 11, 14, 0.9184536902),
        ("Geant2012.graphml", 40, 61, 0.9788343965),
        ("Cogentco.gml", 197, 243, 0.9983270100),
    ],
)
def test_real_graphs(shared, name, agents, edges, value):
    walk = TokenWalk(shared / "graphs" / name)
    found = train(data=SyntheticLinear(2), cooperation=walk, steps=3).summary["graph"]
    assert (found["agents"], found["edges"]) == (agents, edges)
    assert chains.second_singular_value(graphs.metropolis_weights(walk.links)) == pytest.approx(
        value, abs=1e-10
    )


@pytest.mark.parametrize(
    "text",
    [
        "10 2\n2 3\n",
        "1e+01 2.0 {'a': 1, 'b': 2}\n2 3 {}\n",
        "w,to,from\n1,10,2\n1,2,3\n",
        "\ufeffSource,Target,Weight\r\n2,3,0.5\r\n\r\n10,2,1\r\n",
        "# edges\n2\t10\n3\t2\n2\t3",
    ],
)
def test_edge_lists(saved, text):
    graph = graphs.resolved(saved(text))
    assert nx.utils.edges_equal(graph.edges, [(0, 1), (0, 2)])


def test_an_unknown_heading_is_not_taken_for_an_edge(saved):
    with pytest.raises(SettingError, match="line 1 has words"):
        graphs.resolved(saved("here,there\n1,2\n"))
    with pytest.raises(SettingError, match="looks like a matrix"):
        graphs.resolved(saved("0 1 1\n1 0 1\n1 1 0\n"))


def test_the_command_line_reads_a_series_in_order_and_repeats(saved, tmp_path, capsys):
    path = saved("".join(f"{np.sin(step):.6f}\n" for step in range(60)))
    flags = [
        "--model",
        "LinearRegression",
        "--data",
        "TimeSeries",
        "--data.path",
        str(path),
        "--data.lags",
        "2",
    ]
    main(
        ["train", *flags, "--sampler.batch_size", "3", "--optimizer.lr", "0.3", "--out", str(tmp_path / "a")]
    )
    main(["train", "--config", str(tmp_path / "a" / "config.yaml"), "--out", str(tmp_path / "b")])
    shown = capsys.readouterr().out
    assert shown.count("· Sequential ·") == 2
    assert shown.count(f"coefficients {2 * np.cos(1):.5g}") == 4
