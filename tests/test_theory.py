"""The formulas, against reference values, brute force and other libraries."""

import math

import numpy as np
import pytest
import torch
from helpers import CENTRES, CURVATURES, train
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import solve_continuous_lyapunov
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression as SkLogistic
from sklearn.linear_model import Ridge
from torch import nn

from fedsgd import SettingError, theory
from fedsgd.cooperation import LeastSquaresFusion
from fedsgd.datamodules import Arrays, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LogisticRegression, RobustRegression
from fedsgd.optim import ProjectedSubgradient
from fedsgd.samplers import Markov
from fedsgd.theory import LMS, Constants, GradientNoise, TwoGaussians

SEEDS = st.integers(0, 10**6)


def lms(**settings):
    return LMS([1, 2, 3], [1, -1, 0.5], 0.1, **settings)


def digits(value):
    """Equal to the six significant digits that the reference shows."""
    return pytest.approx(value, rel=4e-6)


def test_two_gaussians_err_as_often_as_they_say():
    rule, random = TwoGaussians([0.3, 0.4], prior=0.7), np.random.default_rng(0)
    assert rule.error(4) == digits(0.138749)
    labels = np.where(random.random(200_000) < 0.7, 1, -1)
    observations = labels[:, None, None] * rule.mean + random.normal(size=(len(labels), 4, 2))
    assert (rule.decide(observations) != labels).mean() == pytest.approx(0.138749, abs=4 * 0.00078)


def test_the_posterior_is_bayes_rule():
    rule, seen = TwoGaussians([1, -2], noise_variance=3, prior=0.2), [[0.5, 1], [-1, -3], [2, 0]]
    plus, minus = (
        q * multivariate_normal(y * rule.mean, 3).pdf(seen).prod() for y, q in ((1, 0.2), (-1, 0.8))
    )
    assert rule.posterior(seen) == pytest.approx(plus / (plus + minus))


def test_two_gaussians_at_the_edges():
    assert TwoGaussians([1.0]).decide([[0.0]]) == 1
    assert TwoGaussians([0.0], prior=0.3).error(5) == 0.3
    assert TwoGaussians([1.0], prior=0.9).error(0) == pytest.approx(0.1)
    for prior, label in ((0, -1), (1, 1)):
        assert TwoGaussians([1.0], prior=prior).decide([[-9.0 * label]]) == label
        assert TwoGaussians([1.0], prior=prior).error() == 0


def test_the_penalties_give_the_map_estimates():
    random = np.random.default_rng(0)
    features, targets = random.normal(size=(12, 3)), random.normal(size=12)
    model = LinearRegression(l2=theory.ridge_penalty(0.5, 2.0, rows=12), bias=False)
    found = train(model, Arrays(features, targets), metrics=["msd"], steps=1).optimum
    # The mean of w given y, when the two are jointly Gaussian.
    mean = 2.0 * features.T @ np.linalg.solve(2.0 * features @ features.T + 0.5 * np.eye(12), targets)
    np.testing.assert_allclose(theory.linear_prediction(found, features), features @ mean, rtol=1e-9)

    model = LogisticRegression(l2=theory.logistic_penalty(2.0, rows=12), bias=False)
    found = train(model, Arrays(features, targets > 0), metrics=["msd"], steps=1).optimum
    fitted = SkLogistic(alpha=0.5, fit_intercept=False, tol=1e-12).fit(features, targets > 0)
    np.testing.assert_allclose(found, fitted.coef_[0], atol=1e-6)


def test_leaving_one_out_matches_scikit_learn():
    random = np.random.default_rng(1)
    features = random.normal(size=(10, 6))
    targets, penalties = features[:, 0] + random.normal(size=10), [1e-3, 0.3, 30]

    def held_out(l2, row):
        fit = Ridge(9 * l2, fit_intercept=False).fit(np.delete(features, row, 0), np.delete(targets, row))
        return (fit.predict(features[[row]])[0] - targets[row]) ** 2 / 2

    expected = [np.mean([held_out(l2, row) for row in range(10)]) for l2 in penalties]
    model = LinearRegression(l2=5, bias=False)
    found = theory.cross_validate(model, Arrays(features, targets, agents=3), penalties, folds=10)
    np.testing.assert_allclose(found.table["loss"], expected, rtol=1e-9)
    assert found.l2 == penalties[np.argmin(expected)]
    assert model.l2 == 5


def test_the_generalisation_gap_of_least_squares():
    data = SyntheticLinear(truth=[1, 2, 3], noise_variance=0.5, rows=8)
    rows = data.source()
    w = np.linalg.lstsq(rows.features.numpy(), rows.targets.numpy())[0]
    population = SyntheticLinear(truth=[1, 2, 3], noise_variance=0.5)
    found = theory.generalisation(LinearRegression(bias=False), data, population)
    excess, fitted = (
        np.square(w - [1, 2, 3]).sum() / 2,
        np.square(rows.features.numpy() @ w - rows.targets.numpy()).mean() / 2,
    )
    assert (found.excess, found.gap) == pytest.approx((excess, 0.25 + excess - fitted))

    held = Arrays(rows.features, rows.targets, test_features=[[1, 0, 0]], test_targets=[0.0])
    assert theory.generalisation(LinearRegression(bias=False), held).test_loss == pytest.approx(w[0] ** 2 / 2)


def test_fusion_gives_the_reference_estimate():
    held = [([[1, 0], [1, 1]], [1, 2]), ([[0, 1], [2, 1], [1, -1]], [0, 3, 1])]
    fits = [theory.local_fit(*rows, kappa=1) for rows in held]
    np.testing.assert_allclose(theory.fuse(fits), [7 / 6, 1 / 3], rtol=1e-14)

    data = Arrays(held[0][0] + held[1][0], held[0][1] + held[1][1], agent_ids=[0, 0, 1, 1, 1])
    for engine in ("eager", "fused"):
        result = train(
            LinearRegression(l2=1 / 5, bias=False),
            data,
            cooperation=LeastSquaresFusion(),
            steps=1,
            engine=engine,
        )
        np.testing.assert_allclose(result.model.weight.detach(), [7 / 6, 1 / 3], rtol=1e-14)
    assert result.summary["fusion"] == {"raw": 15, "pairs": 14, "triangles": 12}
    assert result.summary["costs"] == {"samples": 5, "scalars": 12, "messages": 2, "bits": 12 * 64}


def test_full_pairs_beat_raw_rows_once_there_are_more_rows_than_weights():
    for rows in range(1, 9):
        traffic = theory.fusion_traffic(4, [rows] * 3)
        assert (traffic.pairs < traffic.raw) == (rows > 4)


@given(SEEDS, st.sampled_from([0, 0.3]), st.sampled_from(["rows", "equal"]))
def test_fusion_solves_the_pooled_problem_though_no_agent_could(seed, l2, weights):
    random, sizes = np.random.default_rng(seed), np.array([1, 2, 4, 3])
    features, targets = random.normal(size=(10, 4)) * [1, 1e3, 1e-3, 1], random.normal(size=10)
    data = Arrays(features, targets, agent_ids=np.repeat(range(4), sizes), weights=weights)
    result = train(LinearRegression(l2=l2), data, cooperation=LeastSquaresFusion(), steps=1, engine="eager")
    roots = np.sqrt(np.repeat(1 / (4 * sizes), sizes) if weights == "equal" else np.full(10, 0.1))
    design = np.vstack([np.c_[features, np.ones(10)] * roots[:, None], math.sqrt(l2) * np.eye(5)])
    expected = np.linalg.lstsq(design, np.r_[targets * roots, np.zeros(5)])[0]
    np.testing.assert_allclose(result.weights[0, 0], expected, rtol=1e-6)


def test_fusion_takes_any_linear_module_with_a_squared_loss():
    model, data = nn.Linear(3, 1).double(), SyntheticLinear(3, rows=[4, 7])
    model.l2 = 0.2

    def loss(output, target):
        return nn.functional.mse_loss(output[:, 0], target)

    result = train(model, data, loss=loss, cooperation=LeastSquaresFusion(), steps=2, metrics=["msd"])
    assert result.summary["final"]["msd"] < 1e-25


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": RobustRegression()}, "squared loss"),
        ({"model": LogisticRegression(), "data": SyntheticClasses(rows=9)}, "squared loss"),
        ({"data": SyntheticLinear()}, "endless"),
        ({"data": SyntheticLinear(rows=2), "sampler": Markov([[0.5, 0.5], [0.1, 0.9]])}, "weighs"),
        ({"optimizer": ProjectedSubgradient(radius=0.1)}, "projects"),
    ],
)
def test_fusion_refuses_what_it_would_get_wrong(settings, message):
    with pytest.raises(SettingError, match=message):
        train(cooperation=LeastSquaresFusion(), **settings)


def test_the_classical_constants_of_lms():
    constants = lms().constants
    assert (constants.nu, constants.delta, constants.c) == pytest.approx((1, 3, 36))
    assert vars(constants.noise) == pytest.approx({"alpha2": 0, "beta2": 27, "gamma2": 0, "sigma2": 0.6})
    assert (constants.contraction(0.01), constants.floor(0.01)) == pytest.approx((0.9836, 0.006))
    thinned = lms(batch_size=4, p=0.5).constants
    assert (thinned.c, thinned.floor(0.01)) == pytest.approx((9 / 0.5 + 27 / 2, 0.003))


def test_noise_composes_as_enumeration_says():
    values, noise = np.array([1.0, 2, 6]), GradientNoise(sigma2=np.var([1, 2, 6]))

    def promised(composed):
        return composed.alpha2 * values.mean() ** 2 + composed.sigma2

    def pairs(outcomes):
        return np.add.outer(outcomes, outcomes).ravel() / 2

    def sometimes(outcomes):  # With probability 1/4.
        return np.r_[4 * outcomes, np.zeros(3 * len(outcomes))]

    assert promised(noise.batched(2)) == pytest.approx(pairs(values).var())
    assert promised(noise.batched(2, out_of=3)) == pytest.approx(np.var([1.5, 3.5, 4]))
    assert promised(noise.missing(0.25)) == pytest.approx(sometimes(values).var())
    assert promised(noise.batched(2).missing(0.25)) == pytest.approx(sometimes(pairs(values)).var())
    assert promised(noise.missing(0.25).batched(2)) == pytest.approx(pairs(sometimes(values)).var())


@given(
    st.floats(0.01, 1),
    st.floats(1, 30),
    st.lists(st.floats(0, 5), min_size=4, max_size=4),
    st.floats(0.01, 1),
)
def test_the_bounds_are_within_the_classical_ones(nu, delta, noise, share):
    constants, steps = Constants(nu, delta, GradientNoise(*noise)), np.array([0, 1, 7, 1000, 10**7])
    lr = share * constants.step_limit / 2
    classical = constants.contraction(lr) ** steps * 2 + constants.floor(lr)
    assert (constants.msd_bound(lr, 2, steps) <= classical * (1 + 1e-9) + 1e-15).all()
    assert constants.safe_step_limit >= constants.step_limit * (1 - 1e-12)
    summed = constants.excess_risk_bound(lr, 2, np.arange(1, 301)).sum()
    assert constants.regret_bound(lr, 2, 300) == pytest.approx(summed, rel=1e-6, abs=1e-12)
    for metric, bound in (("msd", constants.msd_bound), ("excess_risk", constants.excess_risk_bound)):
        plan = constants.plan(2, 1e-3, metric)
        assert bound(plan.lr, 2, plan.steps) <= 1e-3 * (1 + 1e-9)


def test_iteration_complexity_and_regret_of_lms():
    constants = lms().constants
    assert constants.plan(2.25, 1e-3) == (pytest.approx(1 / 1200), math.ceil(1200 * math.log(4500)))
    lr = constants.regret_step(2.25, 10**6)
    assert lr == pytest.approx(1.5 / math.sqrt(0.6e6))
    assert (
        lms().curve(lr, 10**6)["regret"].item()
        < constants.regret_bound(lr, 2.25, 10**6)
        < 3 * 1.5 * math.sqrt(0.6e6)
    )


def test_the_descent_rate_is_attained_on_a_quadratic():
    constants = Constants(1, 4)
    for lr in (0.1, 0.4, 0.49):
        assert constants.descent_rate(lr) == pytest.approx(
            np.linalg.norm(np.eye(2) - lr * np.diag([1, 4]), 2)
        )
    assert (constants.safe_step_limit, constants.step_limit) == (2 / 4, 2 / 16)
    assert constants.plan(1, 0.36**10 * 1.01) == (0.4, 10)


@pytest.mark.parametrize(
    ("settings", "lr", "step", "early", "steady", "limit"),
    [
        ({}, 0.01, 50, 0.534130, (1.57923e-3, 1.58460e-3), 0.182121),
        ({"batch_size": 4, "p": 0.5}, 0.05, 20, 0.190120, (4.71562e-3, 4.82808e-3), 0.208218),
    ],
)
def test_the_reference_values_of_lms(settings, lr, step, early, steady, limit):
    model = lms(**settings)
    curve = model.curve(lr, [10**9, step])
    assert curve["msd"].tolist() == digits([steady[0], early])
    assert model.steady_state(lr) == digits(steady)
    assert model.stability_limit == digits(limit)


def matrix_step(moment, covariance, lr, batch_size, p, noise_variance):
    product = covariance @ moment
    noise = (batch_size + 1) * product @ covariance + (np.trace(product) + noise_variance) * covariance
    return moment - lr * (product + moment @ covariance) + lr**2 / (p * batch_size) * noise


def moments_by_the_matrix_recursion(covariance, error, lr, steps, batch_size, p):
    moment = np.outer(error, error)
    for _ in range(steps):
        moment = matrix_step(moment, covariance, lr, batch_size, p, 0.3)
    return np.trace(moment), np.trace(covariance @ moment) / 2


@given(SEEDS, st.integers(1, 5), st.floats(0.1, 1))
def test_lms_is_the_matrix_recursion_and_turns_unstable_at_its_limit(seed, batch_size, p):
    random = np.random.default_rng(seed)
    root, truth, start = random.normal(size=(3, 6)), *random.normal(size=(2, 3))
    model = LMS(root @ root.T, truth, 0.3, batch_size, p)
    limit = model.stability_limit
    found = model.curve(0.7 * limit, 40, start).iloc[0]
    expected = moments_by_the_matrix_recursion(root @ root.T, truth - start, 0.7 * limit, 40, batch_size, p)
    assert (found["msd"], found["excess_risk"]) == pytest.approx(expected, rel=1e-9)
    images = [
        matrix_step(unit, root @ root.T, limit, batch_size, p, 0) for unit in np.eye(9).reshape(9, 3, 3)
    ]
    assert abs(np.linalg.eigvals(np.reshape(images, (9, 9)))).max() == pytest.approx(1, abs=1e-12)


def test_lms_with_very_many_features():
    white = LMS(2.0, np.ones(100_000), 0.3, batch_size=3, p=0.5)
    assert white.stability_limit == pytest.approx(2 * 0.5 * 3 / (2 * (100_000 + 4)))
    assert white.curve(1e-6, 10**10)["msd"].item() == pytest.approx(white.steady_state(1e-6).msd)
    variances = np.linspace(1, 2, 400)
    expected = moments_by_the_matrix_recursion(np.diag(variances), np.ones(400), 1e-3, 5, 1, 1)
    assert LMS(variances, np.ones(400), 0.3).curve(1e-3, 5)["msd"].item() == pytest.approx(expected[0])


def test_small_steps_solve_the_lyapunov_equation():
    hessian, noise = np.array([[2, 0.5], [0.5, 1]]), np.array([[1, -0.3], [-0.3, 4]])
    moment = solve_continuous_lyapunov(hessian, 0.01 * noise)
    expected = np.trace(moment), np.trace(hessian @ moment) / 2
    assert theory.small_step_steady_state(0.01, hessian, noise) == pytest.approx(expected)


def test_the_long_run_covariance_of_the_reference_walk():
    walk, gradients = (
        np.array([[2, 1, 0, 0], [1, 0, 1, 1], [0, 1, 0.5, 1.5], [0, 1, 1.5, 0.5]]) / 3,
        CURVATURES * (0.3 - CENTRES),
    )
    noise = theory.long_run_covariance(walk, gradients)
    assert noise.item() == pytest.approx(14.059375)
    assert theory.long_run_covariance(np.full((4, 4), 0.25), gradients).item() == pytest.approx(16.775)
    assert theory.small_step_steady_state(0.002, 2.5, noise).msd == digits(5.62375e-3)


@given(SEEDS)
def test_the_long_run_covariance_is_the_sum_over_lags(seed):
    random = np.random.default_rng(seed)
    matrix, values = random.dirichlet(np.ones(5), 5), random.normal(size=(5, 2))
    law = np.linalg.matrix_power(matrix, 500)[0]
    centred = values - law @ values
    lags = [centred.T * law @ np.linalg.matrix_power(matrix, lag) @ centred for lag in range(200)]
    np.testing.assert_allclose(
        theory.long_run_covariance(matrix, values), sum(lags) + sum(lags[1:]).T, atol=1e-9
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TwoGaussians([1], prior=1.5), "at most 1"),
        (lambda: TwoGaussians([1, 2]).decide([1, 2]), r"shape \(N, 2\)"),
        (lambda: theory.ridge_penalty(1, 0, 10), "prior_variance"),
        (lambda: theory.fuse([]), "no fits"),
        (lambda: theory.fuse([theory.local_fit([[1]], [1], kappa) for kappa in (1, 2)]), "one prior"),
        (lambda: Constants(2, 1), "nu must be at most delta"),
        (lambda: lms().constants.floor(0.03), "needs lr"),
        (lambda: lms().constants.msd_bound(0.1, 1, 5), "below 0.0714"),
        (lambda: lms().curve(0.01, [1.5]), "whole numbers"),
        (lambda: LMS([1, 2], [1, 2, 3], 0.1), "does not fit"),
        (lambda: LMS([1, 0], [1, 2], 0.1), "no single optimum"),
        (lambda: theory.small_step_steady_state(0.1, torch.zeros(2, 2), np.eye(2)), "positive definite"),
        (lambda: theory.cross_validate(LinearRegression(), SyntheticLinear()), "data.rows"),
        (lambda: theory.cross_validate(LinearRegression(), SyntheticLinear(rows=3)), "only 3 rows"),
        (lambda: theory.generalisation(LinearRegression(), SyntheticLinear(rows=30)), "test_fraction"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(SettingError, match=message):
        call()


def test_an_unstable_step_has_no_steady_state():
    with pytest.raises(theory.NoTheory, match=r"stable only below 0\.182121"):
        lms().steady_state(0.19)
