import json
from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from helpers import KITE, train
from scipy import sparse

from fedsgd import SettingError, graphs
from fedsgd.chains import second_singular_value
from fedsgd.cli.main import main
from fedsgd.cooperation import Diffusion, PushSum, TokenWalk
from fedsgd.datamodules import SyntheticLinear
from fedsgd.graphs import Topology
from fedsgd.optim import GradientDescent


@pytest.fixture
def saved(tmp_path):
    def save(text, name="graph.txt"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def only(graph, agents, seed=0, **parameters):
    (links,) = Topology(graph, **parameters).phases(agents, seed)
    return links


@pytest.mark.parametrize(
    ("name", "radius", "agents", "edges", "value"),
    [
        ("mote_locs.txt", 6, 54, 91, 0.9864139475),
        ("mote_locs.txt", 10, 54, 221, 0.9449762231),
        ("karate.edgelist", None, 34, 77, 0.9687871776),
        ("power.gml", None, 4941, 6594, 0.9998807626),
        ("Abilene.gml", None, 11, 14, 0.9184536902),
        ("Geant2012.graphml", None, 40, 61, 0.9788343965),
        ("Cogentco.gml", None, 197, 243, 0.9983270100),
    ],
)
def test_real_graphs_give_their_reference_values(shared, name, radius, agents, edges, value):
    method = Diffusion(shared / "graphs" / name, radius=radius)
    found = train(data=SyntheticLinear(2), cooperation=method, steps=3, engine="fused").summary["graph"]
    assert found == pytest.approx(
        {"agents": agents, "edges": edges, "second_singular_value": value}, abs=1e-10
    )


@pytest.mark.parametrize(
    ("name", "radius", "message"),
    [
        ("Bandcon.graphml", None, "disconnected: it has 2 components"),
        ("mote_locs.txt", 5, "disconnected: it has 4 components.*Raise cooperation.radius"),
        ("mote_locs.txt", None, "give cooperation.radius"),
        ("Abilene.gml", 5, "radius is only for"),
    ],
)
def test_real_graphs_that_cannot_be_used_say_why(shared, name, radius, message):
    with pytest.raises(SettingError, match=message):
        graphs.combination_matrix(shared / "graphs" / name, radius=radius)


@pytest.mark.parametrize(
    "text",
    [
        "id x y\n7 0 0\n8 3 4\n9 6 8\n",
        "9,6,8\r\n7,0,0\r\n8,3,4\r\n",
        "a\t0\t0\nb\t3\t4\nc\t6\t8",
        "x,y\n0,0\n3,4\n6,8\n",
        "x y z\n0 0 1\n0 3 5\n0 6 9\n",
        "y;warmth;x;id\n8,5;20;6;9\n0,5;21;0;7\n4,5;19;3;8\n",
        "7;0,5;0\n8;3,5;4\n9;6,5;8\n",
        "# metres\n0.1 0.2\n3.1 4.2\n6.1 8.2\n",
    ],
)
def test_positions_link_up_to_the_radius_and_are_never_taken_for_edges(saved, text):
    assert only(saved(text), 3, radius=5).toarray().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    with pytest.raises(SettingError, match=r"give cooperation\.radius"):
        Topology(saved(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 0 0\n2 1\n3 2 2\n", "line 2"),
        ("id x y\n1 0 0\n2 nan 1\n", "line 3"),
        ("1 0 0\n1 1 1\n", "comes twice"),
        ("source,target\n1,2\n2,3\n", "edge list"),
        ("id,x\n1,0\n2,1\n", "columns x and y"),
        ("x y\n", "no nodes"),
    ],
)
def test_bad_positions_are_refused(saved, text, message):
    with pytest.raises(SettingError, match=message):
        Topology(saved(text), radius=5)


def test_an_edge_leads_from_the_sender_to_the_listener(saved):
    cycle = nx.cycle_graph(3, nx.DiGraph)
    for links in (
        only(cycle, 3),
        only(saved("0 1\n1 2\n2 0\n"), 3, directed=True),
        only(saved("\n".join(nx.generate_gml(cycle)), "graph.gml"), 3),
        only(saved("\n".join(nx.generate_graphml(cycle)), "graph.graphml"), 3),
    ):
        assert links.toarray().tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("agents", [1, 2, 3, 30])
@pytest.mark.parametrize("name", graphs.families.FAMILIES)
def test_every_family_is_connected_by_default_and_fixed_by_the_seed(name, agents):
    first, again = (sum(Topology(name).phases(agents, seed=3)).toarray() for _ in range(2))
    assert nx.is_strongly_connected(nx.DiGraph(first))
    assert (first == again).all()
    assert not first.diagonal().any()


def test_random_graphs_have_the_density_of_their_definitions():
    drawn = np.mean([only("erdos_renyi", 12, seed, probability=0.6).toarray() for seed in range(200)], axis=0)
    assert all(abs(drawn[pair] - 0.6) < 4 * (0.24 / 200) ** 0.5 for pair in combinations(range(12), 2))
    # The chance that two points of the unit square are within r is πr² − 8r³/3 + r⁴/2.
    within = np.pi * 0.2**2 - 8 * 0.2**3 / 3 + 0.2**4 / 2
    assert only("geometric", 2000, radius=0.2).nnz / (2000 * 1999) == pytest.approx(within, rel=0.03)
    lattice, rewired = (only("small_world", 1000, probability=p, degree=4) for p in (0, 0.3))
    assert not (lattice != graphs.adjacency("double_ring", 1000)).nnz
    assert rewired.nnz == 4000
    assert rewired.multiply(lattice).nnz / 4000 == pytest.approx(0.7, abs=0.04)


def test_exponential_graphs_have_their_known_spectra():
    # Ying et al. (2021): with 2ⁿ agents the second modulus is 1 − 2/(n + 1), and n hops average exactly.
    values = graphs.spectrum(graphs.combination_matrix("exponential", 32))
    assert np.sort(abs(values))[-2] == pytest.approx(1 - 2 / 6)
    turns = graphs.Combination.by_rule(Topology("one_peer_exponential").phases(32))
    np.testing.assert_allclose(np.linalg.multi_dot([one.toarray() for one in turns.matrices]), 1 / 32)
    assert (turns.period, turns.second_singular_value) == (5, 0)
    assert only("exponential", 32, degree=2)[[5]].indices.tolist() == [3, 4]


def test_matchings_give_each_agent_one_partner_at_most():
    phases = Topology("matchings", degree=4).phases(9)
    assert [sorted(links.sum(axis=1)) for links in phases] == [[0] + [1] * 8] * 4


@pytest.mark.parametrize("agents", [10, 600])
def test_graphs_taken_in_turn_mix_as_their_product_does(agents):
    turns = graphs.Combination.by_rule(Topology(["ring", "expander"]).phases(agents))
    product = (turns.matrices[1] @ turns.matrices[0]).toarray()
    expected = np.linalg.norm(product - 1 / agents, 2) ** 0.5
    assert turns.second_singular_value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("rule", "twelfths", "perron"),
    [
        ("metropolis", [[9, 3, 0, 0], [3, 3, 3, 3], [0, 3, 5, 4], [0, 3, 4, 5]], [3, 3, 3, 3]),
        ("uniform", [[6, 6, 0, 0], [3, 3, 3, 3], [0, 4, 4, 4], [0, 4, 4, 4]], [2, 4, 3, 3]),
        ("laplacian", [[9, 3, 0, 0], [3, 3, 3, 3], [0, 3, 6, 3], [0, 3, 3, 6]], [3, 3, 3, 3]),
    ],
)
def test_rules_and_their_perron_vectors(rule, twelfths, perron):
    matrix = graphs.combination_matrix(KITE, rule=rule)
    np.testing.assert_allclose(12 * matrix.toarray(), twelfths)
    np.testing.assert_allclose(12 * graphs.perron_vector(matrix), perron)


def test_the_spectrum_of_a_ring_and_the_perron_vector_of_a_slow_path():
    expected = np.sort(1 + 2 * np.cos(2 * np.pi * np.arange(7) / 7))[::-1] / 3
    np.testing.assert_allclose(graphs.spectrum(graphs.combination_matrix("ring", 7)), expected)
    law = graphs.perron_vector(graphs.combination_matrix("path", 300, "uniform"))
    np.testing.assert_allclose(law, np.r_[2, [3] * 298, 2] / 898)


def test_a_matrix_typed_with_few_digits_is_made_exactly_symmetric(saved):
    text = "0.75 0.25 0 0\n0.25 0.25 0.25 0.25\n0 0.25 0.416667 0.333333\n0 0.25 0.333333 0.416666\n"
    matrix = graphs.Combination.given("matrix", saved(text)).matrices[0]
    assert not (matrix != matrix.T).nnz
    np.testing.assert_allclose(matrix.sum(axis=0), 1, rtol=0, atol=1e-15)
    assert second_singular_value(matrix) == pytest.approx(0.75, abs=1e-6)


@pytest.mark.parametrize(
    ("graph", "parameters", "message"),
    [
        ("erdos_renyi", {"probability": 0.01}, "So were all.*Raise cooperation.probability"),
        ("erdos_renyi", {"probability": 1.5}, "at most 1"),
        ("ring", {"probability": 0.5}, "only for these graphs: erdos_renyi, small_world"),
        ("small_world", {"degree": 3}, "even"),
        (nx.path_graph(20, nx.DiGraph), {}, "disconnected.*both ways"),
        ([nx.empty_graph(20)] * 2, {}, "disconnected"),
        ([nx.path_graph(20), nx.path_graph(range(1, 21))], {}, "same nodes"),
        ([], {}, "empty"),
    ],
)
def test_bad_graphs_are_refused(graph, parameters, message):
    with pytest.raises(SettingError, match=message):
        Topology(graph, **parameters).phases(20)


def test_a_token_takes_the_random_graphs_but_no_changing_one():
    walk = TokenWalk("erdos_renyi", probability=1)
    assert train(cooperation=walk, steps=1, engine="eager").summary["graph"]["edges"] == 3
    with pytest.raises(SettingError, match="must not vary in time"):
        train(cooperation=TokenWalk("matchings"))


@pytest.mark.parametrize("method", [Diffusion("geometric"), PushSum("one_peer_exponential")])
def test_a_hundred_thousand_agents_need_only_their_edges(method):
    data = SyntheticLinear(2, agents=100_000)
    result = train(data=data, cooperation=method, optimizer=GradientDescent(lr=0.1), steps=20, engine="fused")
    assert all(map(sparse.issparse, method.combination.matrices))
    assert result.weights.std(1).max() < 0.1 * result.weights.mean(1).norm()


def test_the_command_line_sweeps_a_graphs_parameter(tmp_path):
    flags = "--model LinearRegression --data SyntheticLinear --data.agents 12 --steps 5 --metrics [risk]"
    flags += " --cooperation Diffusion --cooperation.graph [exponential,exponential]"
    flags += " --sweep cooperation.degree=1,3"
    main(["train", *flags.split(), "--out", str(tmp_path)])
    summaries = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/summary.json"))]
    assert [summary["graph"]["edges"] for summary in summaries] == [12, 36]


def test_a_spreadsheets_error_is_no_comment(tmp_path):
    (tmp_path / "edges.csv").write_text("# Made by hand\n1,2\n#REF!,3\n2,3\n")
    with pytest.raises(SettingError, match="line 3"):
        graphs.combination_matrix(tmp_path / "edges.csv")
