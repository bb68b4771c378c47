"""The reference optimum against independent solvers."""

import numpy as np
import pytest
import torch
from helpers import train
from scipy import optimize
from sklearn import linear_model, svm
from torch import nn

from fedsgd.datamodules import Arrays, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LinearSVM, LogisticRegression, RobustRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.theory import optimum

RNG = np.random.default_rng(0)
H = RNG.normal(size=(120, 4))
Y = H @ [1, -2, 0.5, 0] + RNG.normal(size=120)
SIGNS, CLASSES = np.sign(Y), np.digitize(Y, [-1, 1])


def solved(model, targets=Y, features=H, **settings):
    return train(
        model,
        Arrays(features, targets),
        **{"steps": 1, "metrics": None, "optimizer": GradientDescent(lr=1e-15), **settings},
    )


@pytest.mark.parametrize("matrix_work", [0, 1e9], ids=["conjugate gradients", "matrix"])
@pytest.mark.parametrize(("model", "targets"), [(LogisticRegression, SIGNS), (SoftmaxRegression, CLASSES)])
def test_classifiers_match_scikit_learn(model, targets, matrix_work, monkeypatch):
    monkeypatch.setattr(optimum, "_MATRIX_WORK", matrix_work)
    fit = linear_model.LogisticRegression(
        alpha=0.01 * 120, fit_intercept=False, solver="newton-cg", tol=1e-13
    ).fit(H, targets)
    np.testing.assert_allclose(
        solved(model(l2=0.01, bias=False), targets).optimum, fit.coef_.ravel(), atol=1e-9
    )


def test_least_squares_with_features_in_very_different_units():
    scaled = H * [1e-4, 1, 1e3, 1e5] + [0, 0, 5e3, 0]
    exact = np.linalg.lstsq(np.c_[scaled, np.ones(120)], Y)[0]
    np.testing.assert_allclose(solved(LinearRegression(), features=scaled).optimum, exact, rtol=1e-6)


def test_the_svm_matches_liblinear():
    fit = svm.LinearSVC(
        C=1 / (0.05 * 120), loss="hinge", fit_intercept=False, tol=1e-11, max_iter=10**6, random_state=0
    ).fit(H, SIGNS)
    np.testing.assert_allclose(solved(LinearSVM(l2=0.05, bias=False), SIGNS).optimum, fit.coef_[0], atol=1e-7)


@pytest.mark.parametrize("box", [None, (-1.0, 0.7), (0.0, np.inf)])
def test_robust_regression_matches_a_linear_programme(box):
    bounds = [box or (None, None)] * 4 + [(0, None)] * 240
    exact = optimize.linprog(
        np.r_[np.zeros(4), np.ones(240) / 120],
        A_eq=np.c_[H, np.eye(120), -np.eye(120)],
        b_eq=Y,
        bounds=bounds,
    )
    result = solved(RobustRegression(bias=False), optimizer=ProjectedSubgradient(box=box))
    assert result.summary["optimum"]["risk"] == pytest.approx(exact.fun, abs=1e-9)


def test_least_squares_in_a_ball_and_in_a_box():
    def ridge(penalty):
        return np.linalg.solve(H.T @ H + penalty * np.eye(4), H.T @ Y)

    on_sphere = ridge(optimize.brentq(lambda penalty: np.linalg.norm(ridge(penalty)) - 1, 0, 1e4, xtol=1e-13))
    in_box = optimize.lsq_linear(H, Y, (-1, 0.7), method="bvls").x
    for exact, constraint in (
        (on_sphere, {"radius": 1}),
        (in_box, {"box": (-1, 0.7)}),
        (ridge(0), {"radius": 9}),
    ):
        result = solved(LinearRegression(bias=False), optimizer=ProjectedSubgradient(**constraint))
        np.testing.assert_allclose(result.optimum, exact, atol=1e-9)


def test_a_users_convex_model_gets_an_optimum():
    result = solved(nn.Sequential(nn.Linear(4, 1, bias=False), nn.Flatten(0)), loss=nn.MSELoss())
    np.testing.assert_allclose(result.optimum, np.linalg.lstsq(H, Y)[0], atol=1e-6)


def test_a_subclass_with_another_loss_is_not_solved_as_its_parent():
    class Squared(RobustRegression):
        def loss(self, output, target):
            return (output - target).square().mean()

    np.testing.assert_allclose(solved(Squared(bias=False)).optimum, np.linalg.lstsq(H, Y)[0], atol=1e-12)


class Pinball(LinearRegression):
    def loss(self, output, target):
        return torch.maximum(0.9 * (target - output), 0.1 * (output - target)).mean()


@pytest.mark.parametrize("matrix_work", [0, 1e9], ids=["conjugate gradients", "matrix"])
@pytest.mark.parametrize(
    ("settings", "has_excess", "reason"),
    [
        ({"model": LinearRegression(), "features": H[:, [0, 1, 1]]}, True, "many weights"),
        ({"model": SoftmaxRegression(), "targets": CLASSES}, True, "many weights"),
        ({"model": LogisticRegression(), "targets": H[:, 0] > 0}, True, "falls for ever"),
        ({"model": Pinball(l2=0.01)}, False, "kinks"),
        (
            {
                "model": nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1), nn.Flatten(0)),
                "loss": nn.MSELoss(),
            },
            False,
            "not convex",
        ),
    ],
)
def test_without_a_unique_optimum_there_is_no_msd_and_the_run_says_why(
    settings, has_excess, reason, matrix_work, monkeypatch
):
    monkeypatch.setattr(optimum, "_MATRIX_WORK", matrix_work)
    result = solved(**settings)
    assert "msd" not in result.curves
    assert ("excess_risk" in result.curves) == has_excess
    assert reason in " ".join(result.summary["notes"])


def test_endless_least_squares_is_exact_for_agents_that_differ():
    truths, covariance = np.array([[1.0, 0], [0, 3], [2, 0]]), np.array([[2, 0.5], [0.5, 1]])
    data = SyntheticLinear(truth=truths, covariance=covariance, noise_variance=0.2)
    result = train(LinearRegression(bias=False), data, metrics=None, optimizer=GradientDescent(lr=0.01))
    gaps = truths - truths.mean(0)
    np.testing.assert_allclose(result.optimum, truths.mean(0), atol=1e-12)
    assert result.summary["optimum"]["risk"] == pytest.approx(
        (np.trace(gaps @ covariance @ gaps.T) / 3 + 0.2) / 2, abs=1e-12
    )
    assert not result.summary["notes"]


def test_endless_logistic_regression_comes_near_the_bayes_rule_and_says_it_is_an_estimate():
    result = train(LogisticRegression(bias=False), SyntheticClasses(3, separation=0.8), metrics=["msd"])
    assert result.optimum.norm().item() == pytest.approx(2 * 0.8, abs=5e-3)  # The log-odds are 2·meanᵀh.
    assert "fixed sample" in " ".join(result.summary["notes"])
