import json
from functools import partial

import networkx as nx
import numpy as np
import pytest
from helpers import CENTRES, CURVATURES, KITE, train, train_four_agents
from scipy.linalg import solve_discrete_lyapunov

import fedsgd
from fedsgd import graphs, theory
from fedsgd.cooperation import (
    DGD,
    EXTRA,
    NEXT,
    AugDGM,
    Diffusion,
    DIGing,
    ExactDiffusion,
    MultitaskDiffusion,
    PushSum,
)
from fedsgd.datamodules import Arrays, LibSVM, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LinearSVM, LogisticRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Bernoulli, FullBatch, Markov

ERRORS = ["msd", "excess_risk"]
METHODS = [
    DGD,
    Diffusion,
    partial(Diffusion, order="cta"),
    EXTRA,
    ExactDiffusion,
    DIGing,
    NEXT,
    AugDGM,
    MultitaskDiffusion,
]


def run(model, data, cooperation, lr, **settings):
    settings = {"metrics": ERRORS, "points": 20, **settings}
    return train(model, data, cooperation=cooperation, optimizer=GradientDescent(lr=lr), **settings)


def assert_on_the_line(result, kind, slack=0.0):
    """Within four standard errors, and a relative `slack`."""
    table = result.table()
    for metric in ERRORS:
        line, error = table[f"{metric}_{kind}"], table[f"{metric}_stderr"].fillna(0)
        assert line.notna().all()
        assert ((table[metric] - line).abs() <= 4 * error + (slack + 1e-7) * line).all()


def test_the_reference_steady_state_of_diffusion_with_additive_noise():
    # The rows h = √H and y = ±√(v/H) have the gradients H·w ∓ √v.
    variances, signs = np.array([1.0, 2, 3, 4]), np.tile([1, -1], 4)
    features, targets = np.sqrt(CURVATURES).repeat(2), np.sqrt(variances / CURVATURES).repeat(2) * signs
    data = Arrays(features[:, None], targets, agent_ids=np.arange(4).repeat(2))
    method = Diffusion(KITE, rule="uniform", reweight=False)
    result = run(LinearRegression(bias=False), data, method, 0.01, steps=4000, runs=2000)
    found, matrix = result.summary["theory"], graphs.combination_matrix(KITE, rule="uniform").toarray()
    covariance = solve_discrete_lyapunov(
        matrix * (1 - 0.01 * CURVATURES), 1e-4 * matrix * variances @ matrix.T
    )
    np.testing.assert_allclose(method.law, np.array([2, 4, 3, 3]) / 12)
    assert (found["kind"], found["steady_msd"]) == ("exact", pytest.approx(np.trace(covariance) / 4))
    assert found["steady_msd"] == pytest.approx(1.36560e-3, abs=5e-9)
    assert found["small_step_msd"] == pytest.approx(1.33065e-3, abs=5e-9)
    assert result.curves["msd"][1:].mean() == pytest.approx(1.36560e-3, rel=0.02)


def test_the_multitask_minimiser_and_the_limit_near_it():
    data = Arrays(np.sqrt(CURVATURES)[:, None], np.sqrt(CURVATURES) * CENTRES, agent_ids=range(4))
    optimum = partial(theory.multitask_optimum, LinearRegression(bias=False), data, KITE)
    np.testing.assert_allclose(optimum(1).flatten(), [1.514894, 0.029787, 1.110638, -0.476596], atol=5.1e-7)
    np.testing.assert_allclose(optimum(0).flatten(), CENTRES, atol=1e-9)
    np.testing.assert_allclose(optimum(1e6).flatten(), 0.3, atol=1e-5)
    large, small = (
        train_four_agents(lr, cooperation=MultitaskDiffusion(KITE), steps=9000) for lr in (0.01, 0.005)
    )
    misses = [(result.weights[0] - optimum(1)).norm() for result in (large, small)]
    assert misses[0] / misses[1] == pytest.approx(2, rel=0.03)
    assert any("aims at a model for each agent" in note for note in small.summary["notes"])
    with pytest.raises(theory.NoTheory, match="not smooth"):
        theory.multitask_optimum(LinearSVM(), SyntheticClasses(2, rows=9, agents=3))


def test_multitask_diffusion_on_unequal_agents_and_its_default_step_under_a_strong_coupling():
    model, data = LogisticRegression(l2=0.1), SyntheticClasses(2, rows=[4, 9, 20], heterogeneity=1)
    method = MultitaskDiffusion("path", coupling=100)
    result = train(model, data, sampler=FullBatch(), cooperation=method, steps=100_000)
    optimum = theory.multitask_optimum(model, data, "path", coupling=100)
    assert result.lr * 100 * nx.laplacian_spectrum(nx.path_graph(3)).max() < 2
    # The limit is one gradient step from it, which is a share lr·η·λ of the agents' small differences.
    assert (result.weights[0] - optimum).norm() < 0.5 * (optimum - optimum.mean(0)).norm()


def test_diffusion_on_a_complete_graph_has_the_curve_of_centralised_lms():
    data = SyntheticLinear(truth=[1, -1, 0.5], covariance=[1, 2, 3], noise_variance=0.1, agents=4)
    line = run(LinearRegression(bias=False), data, Diffusion("complete"), 0.05, steps=400).theory
    expected = theory.LMS([1, 2, 3], [1, -1, 0.5], 0.1, batch_size=4).curve(0.05, line["step"])
    np.testing.assert_allclose(line[["msd_exact", "excess_risk_exact"]], expected[ERRORS], rtol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_without_noise_the_exact_line_is_the_run(method):
    data = SyntheticLinear(2, rows=[4, 5, 9, 7, 3], heterogeneity=1)
    result = run(LinearRegression(l2=0.01), data, method("path"), 0.04, sampler=FullBatch(), steps=60)
    assert_on_the_line(result, "exact")


@pytest.mark.parametrize("method", [DGD, METHODS[2], ExactDiffusion, DIGing, AugDGM])
def test_lms_on_unlike_agents_with_missing_samples_follows_its_exact_line(method):
    data = SyntheticLinear(agents=6, features=2, heterogeneity=0.5, covariance=[[1, 0.5], [0.5, 2]])
    settings = {"sampler": Bernoulli(0.7), "steps": 200, "runs": 3000}
    result = run(LinearRegression(l2=0.01), data, method("path"), 0.03, **settings)
    assert_on_the_line(result, "exact")
    assert result.summary["theory"]["steady_msd"] > 1.2 * result.summary["theory"]["small_step_msd"]


def test_least_squares_on_rows_has_an_exact_line_on_a_directed_graph():
    data, graph = SyntheticLinear(3, rows=[6, 9, 4, 8], heterogeneity=0.5), nx.DiGraph(KITE)
    graph.remove_edge(2, 3)
    result = run(
        LinearRegression(), data, Diffusion(graph), 0.06, sampler=Bernoulli(0.8), steps=100, runs=4000
    )
    assert_on_the_line(result, "exact")


@pytest.mark.parametrize("method", [Diffusion, NEXT])
def test_logistic_regression_on_sorted_labels_follows_its_approximate_line(shared, method):
    model = LogisticRegression(l2=0.01, bias=False)
    data, graph = (
        LibSVM(shared / "libsvm" / "heart_scale", partition="sorted"),
        shared / "graphs" / "Abilene.gml",
    )
    result = run(model, data, method(graph), 0.3, steps=1200, runs=200)
    assert_on_the_line(result, "approximate", slack=0.05)
    found = result.summary["theory"]
    assert (found["steady_squared_bias"] > 0.5 * found["small_step_msd"]) == (method is Diffusion)


@pytest.mark.parametrize("rows", [30, None])
def test_softmax_regression_follows_its_approximate_line(rows):
    data = SyntheticClasses(2, classes=3, agents=5, rows=rows, heterogeneity=1 if rows else 0)
    result = run(SoftmaxRegression(l2=0.05), data, DGD(), 0.1, steps=300, runs=200 if rows else 30, points=3)
    assert_on_the_line(result, "approximate", slack=0.05)


def test_a_slow_ring_keeps_far_more_error_than_first_order_theory_says():
    result = run(LinearRegression(), SyntheticLinear(3, agents=100), Diffusion(), 0.02, steps=2000, runs=50)
    assert_on_the_line(result, "approximate" if "msd_approximate" in result.theory else "exact", slack=0.05)
    # μ·M·σ²/(2K)
    assert result.summary["theory"]["small_step_msd"] == pytest.approx(0.02 * 4 * 0.01 / 200)
    assert result.curves["msd"].iloc[-1] > 4 * result.summary["theory"]["small_step_msd"]


class Mine(Diffusion):
    pass


@pytest.mark.parametrize(
    ("cooperation", "settings", "reason"),
    [
        (Mine(), {}, "does not cover Mine"),
        (Diffusion("matchings"), {}, "varies in time"),
        (PushSum("star"), {}, "covers PushSum only"),
        (Diffusion(), {"lr": 3}, "unstable at this lr"),
        (
            Diffusion(),
            {"lr": 0.9, "data": SyntheticLinear(9, agents=4, noise_variance=0)},
            "mean square unstable",
        ),
        (Diffusion(), {"data": SyntheticLinear(9, agents=2000)}, "would take too long"),
        (Diffusion(), {"sampler": Markov(np.full((5, 5), 0.2))}, "independent samples"),
    ],
)
def test_where_no_line_would_be_right_the_analysis_says_why(cooperation, settings, reason):
    settings = {"data": SyntheticLinear(2, rows=5, agents=4), **settings}
    optimizer = GradientDescent(lr=settings.pop("lr", 0.01))
    analysis = fedsgd.analyze(LinearRegression(), cooperation=cooperation, optimizer=optimizer, **settings)
    assert analysis.steady is None
    assert any(reason in note for note in analysis.notes)


def test_the_analysis_plans_a_run_that_reaches_its_target_and_the_folder_has_the_lines(tmp_path):
    model, data = LinearRegression(), SyntheticLinear(3, agents=8, heterogeneity=0.5)
    analysis = fedsgd.analyze(model, data, cooperation=Diffusion(), target=0.002)
    lr, steps = analysis.predicted
    result = run(model, data, Diffusion(), lr, steps=steps, runs=500, out=tmp_path)
    assert result.summary["final"]["msd"] == pytest.approx(0.002, rel=0.1)
    assert "squared bias" in str(analysis)
    assert json.loads((tmp_path / "summary.json").read_text())["theory"]["steady_msd"] <= 0.001
    assert "msd_exact" in (tmp_path / "theory.csv").read_text()
