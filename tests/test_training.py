"""The Python interface, Lightning, and the metrics."""

import signal
import subprocess
import sys
from functools import partial

import lightning
import networkx as nx
import numpy as np
import pytest
import torch
import torchmetrics
import yaml
from helpers import train
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import accuracy_score, log_loss
from torch import nn

import fedsgd
from fedsgd.cooperation import DIGing, Federated, NetworkMethod, TokenWalk
from fedsgd.datamodules import Arrays, BreastCancer, SyntheticClasses, SyntheticLinear
from fedsgd.models import LinearRegression, LogisticRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import FullBatch, Markov
from fedsgd.training import MSD, CurveMetric, curves

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def test_an_experiment_under_a_plain_trainer(tmp_path):
    settings = {"cooperation": Federated(3, 0.5), "steps": 700, "runs": 2, "points": 7}
    experiment = fedsgd.Experiment(LogisticRegression(l2=0.01), **settings)
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=1, save_top_k=-1)
    trainer = lightning.Trainer(logger=CSVLogger(tmp_path, "", ""), callbacks=[saver], max_epochs=5, **QUIET)
    trainer.fit(experiment, BreastCancer(agents=4))

    expected = train(LogisticRegression(l2=0.01), BreastCancer(agents=4), metrics=None, **settings)
    assert experiment.result().curves.equals(expected.curves)
    logged = np.genfromtxt(tmp_path / "metrics.csv", delimiter=",", names=True)
    assert logged["step"].tolist() == list(range(0, 701, 100))
    np.testing.assert_allclose(logged["risk"], expected.curves["risk"])
    assert len(list(tmp_path.glob("*.ckpt"))) == trainer.global_step > 1
    told = yaml.safe_load((tmp_path / "hparams.yaml").read_text())
    assert (told["cooperation"], told["cooperation.local_steps"], told["runs"]) == ("Federated", 3, 2)


def test_early_stopping_sees_the_metrics():
    class EveryBlock(EarlyStopping):
        def on_train_batch_end(self, trainer, *_):
            self._run_early_stopping_check(trainer)

    stopper = EveryBlock("risk", stopping_threshold=1e9, check_on_train_epoch_end=True)
    summary = train(steps=10**12, metrics=["risk"], callbacks=[stopper]).summary
    assert summary["steps"] == 0
    assert "Training stopped at step 0" in summary["notes"][-1]


@pytest.mark.parametrize(
    "data", [SyntheticLinear(truth=[1, -2], rows=20, agents=3), SyntheticLinear(truth=[1, -2])]
)
def test_a_datamodule_serves_any_lightning_module(data):
    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = LinearRegression(features=2)

        def training_step(self, batch, index):
            return self.model.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return GradientDescent(self.parameters(), lr=0.1)

    module = Plain()
    lightning.Trainer(max_steps=100, logger=False, enable_checkpointing=False, **QUIET).fit(module, data)
    np.testing.assert_allclose(module.model.weight.detach(), [1, -2], atol=0.05)


def test_metrics_match_scikit_learn_and_numpy():
    data = BreastCancer(agents=3, test_fraction=0.25)
    result, rows = train(LogisticRegression(l2=0.1), data, runs=5, steps=40, metrics=None), data.source()
    weights, expected = result.weights[:, 0], {}
    for prefix, (features, labels) in {"": (rows.features, rows.targets), "test_": rows.test}.items():
        chances = torch.sigmoid(weights[:, :-1] @ features.T + weights[:, -1:]).numpy()
        expected[f"{prefix}accuracy"] = [accuracy_score(labels, p > 0.5) for p in chances]
        expected[f"{prefix}loss"] = [log_loss(labels, p) for p in chances]
    expected["risk"] = expected.pop("loss") + 0.05 * weights.square().sum(1).numpy()
    expected["excess_risk"] = expected["risk"] - result.summary["optimum"]["risk"]
    expected["msd"] = (weights - result.optimum).square().sum(1).numpy()
    last = result.curves.iloc[-1]
    assert len(last) == 1 + 2 * len(expected)
    for name, values in expected.items():
        assert last[name] == pytest.approx(np.mean(values), rel=1e-9)
        assert last[f"{name}_stderr"] == pytest.approx(np.std(values, ddof=1) / 5**0.5, rel=1e-7)


def test_a_metric_is_a_torchmetric_that_gathers_runs():
    metric = MSD(torch.zeros(1))
    assert isinstance(metric, torchmetrics.Metric)
    for distance in (1.0, 3.0):
        metric.update(torch.full((1, 1, 1, 1), distance))
    assert metric.compute().tolist() == [[5], [4]]


def test_a_users_metric():
    class Largest(CurveMetric):
        def measure(self, weights):
            return weights.abs().amax(1)

    result = train(metrics=["risk", ("largest", Largest())])
    assert result.summary["final"]["largest"] == result.weights.abs().max()


def test_costly_metrics_are_thinned_but_never_at_the_ends(monkeypatch):
    full = train(metrics=None, points=50, runs=3).curves
    monkeypatch.setattr(curves, "MEASURING_SECONDS", 0)
    thin = train(metrics=None, points=50, runs=3, steps=50)
    measured = thin.curves["risk"].notna()
    assert measured.iloc[[0, -1]].all()
    assert measured.sum() < 30 < full["risk"].notna().sum()
    assert thin.curves["msd"].notna().all()


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_divergence_is_reported_at_its_exact_step(engine):
    # The error doubles at each step from 1, and 2³⁴ is the first power past the limit of 1e10.
    with pytest.raises(fedsgd.DivergenceError, match="at step 34:") as caught:
        train(
            LinearRegression(bias=False),
            Arrays([[1.0]], [1.0]),
            optimizer=GradientDescent(lr=3),
            steps=10**9,
            engine=engine,
        )
    assert caught.value.step == 34


def test_a_fusion_rule_and_a_network_method_are_short_subclasses():
    class Greedy(Federated):
        def fuse(self, changes, weights):
            return changes[changes.norm(dim=1).argmax()]

    class Diffusion(NetworkMethod):
        def step(self, w, state):
            return self.mix(self.adapt(w)), state

    for cooperation in (Greedy(2), Diffusion("path")):
        fused, eager = (
            train(cooperation=cooperation, engine=engine, steps=40).weights for engine in ("fused", "eager")
        )
        torch.testing.assert_close(fused, eager, rtol=0, atol=1e-12)


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_a_sampler_cannot_read_another_agents_rows(engine):
    class Overshooting(fedsgd.samplers.Sampler):
        def advance(self, state, rows, draw):
            return state, draw.integers(6, 1)

    with pytest.raises(fedsgd.FedSGDError, match="Overshooting gave a row number outside"):
        train(sampler=Overshooting(), engine=engine)


def test_a_rule_that_forgets_to_work_in_place_gets_a_note():
    class Forgetful(fedsgd.optim.Optimizer):
        def update(self, param, grad, state, group):
            param = param - grad

    assert "never moved" in train(optimizer=Forgetful).summary["notes"][-1]


def test_ctrl_c_reaches_the_caller_and_keeps_the_curves(tmp_path):
    class Impatient(lightning.Callback):
        def on_train_batch_end(self, *_):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="near step 0"):
        train(callbacks=[Impatient()], out=tmp_path)
    assert signal.getsignal(signal.SIGINT) == handler
    assert (tmp_path / "curves.csv").read_text() == "step\n0\n"


def test_frozen_and_tied_weights():
    first, frozen = nn.Linear(3, 3), nn.Linear(3, 1).requires_grad_(False)
    twin = nn.Linear(3, 3, bias=False)
    twin.weight = first.weight
    model = nn.Sequential(first, nn.Tanh(), first, twin, frozen, nn.Flatten(0)).double()
    data = SyntheticLinear(3, rows=8)
    result = train(
        model,
        data,
        loss=nn.MSELoss(),
        sampler=FullBatch(),
        optimizer=GradientDescent(lr=0.05),
        steps=10,
        engine="fused",
    )
    optimizer, rows = torch.optim.SGD(first.parameters(), lr=0.05), data.source()
    for _ in range(10):
        optimizer.zero_grad()
        nn.MSELoss()(model(rows.features), rows.targets).backward()
        optimizer.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_a_loss_may_use_the_models_parameters(engine):
    class Ridge(LinearRegression):
        def loss(self, output, target):
            return super().loss(output, target) + 0.3 / 2 * self.weight.square().sum()

    settings = {"optimizer": GradientDescent(lr=0.05), "steps": 40, "metrics": None, "engine": engine}
    own, built_in = train(Ridge(bias=False), **settings), train(LinearRegression(0.3, bias=False), **settings)
    np.testing.assert_allclose(own.curves, built_in.curves, atol=1e-12)


def test_a_missing_sample_leaves_a_diffusing_agents_weights_alone():
    class Diffusion(NetworkMethod):
        def step(self, w, state):
            return self.mix(self.adapt(w)), state

    model = LinearRegression(features=3, bias=False)
    nn.init.ones_(model.weight)
    decaying = partial(torch.optim.SGD, lr=0.1, weight_decay=1)
    result = train(
        model, sampler=fedsgd.samplers.Bernoulli(1e-12), optimizer=decaying, cooperation=Diffusion()
    )
    np.testing.assert_allclose(result.weights, 1)


class SelfClipping(LinearRegression):
    def forward(self, features):
        self.weight.data = self.weight.data.clamp(-1, 1)
        return super().forward(features)


HOOKED = LinearRegression(features=3)
HOOKED.weight.register_hook(torch.sign)
FLAT = nn.Sequential(nn.Linear(3, 1), nn.Flatten(0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cooperation": TokenWalk(nx.Graph({"a": ["b"], "c": []}))}, "disconnected.*'a' to 'c'"),
        ({"cooperation": TokenWalk(nx.path_graph(5))}, "3 sizes, but there are 5 agents"),
        ({"cooperation": TokenWalk(nx.DiGraph([(0, 1), (1, 2)]))}, "undirected"),
        (
            {"cooperation": DIGing(), "optimizer": ProjectedSubgradient(radius=1)},
            "DIGing does not find the optimum",
        ),
        ({"sampler": Markov(np.full((5, 5), 0.2))}, "5 states, but agent 1 holds 9 rows"),
        ({"sampler": FullBatch(), "data": SyntheticLinear()}, "endless"),
        ({"sampler": FullBatch}, "must be an instance"),
        ({"optimizer": torch.optim.LBFGS}, "evaluates the loss itself"),
        ({"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau}, "follows a metric"),
        (
            {
                "scheduler": partial(
                    torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=5, cycle_momentum=False
                )
            },
            "scheduler: Tried",
        ),
        ({"model": FLAT}, "no method loss"),
        ({"model": FLAT, "loss": nn.MSELoss(reduction="sum")}, "must be the mean"),
        (
            {"model": nn.Linear(3, 1), "loss": lambda output, target: (output - target).square().mean()},
            "broadcast",
        ),
        ({"model": nn.Sequential(nn.BatchNorm1d(3), FLAT), "loss": nn.MSELoss()}, "BatchNorm"),
        ({"model": nn.Linear(7, 1), "loss": nn.MSELoss()}, "cannot take features"),
        ({"metrics": ["accuracy"]}, "has no accuracy"),
        ({"runs": 10**12}, "Lower runs"),
        ({"model": HOOKED}, "gradient hook"),
        ({"model": SelfClipping()}, "changes its own parameters"),
        (
            {"model": FLAT, "loss": lambda o, t: (o - t).abs().mean() + FLAT[0].bias.sum()},
            "through a closure",
        ),
        (
            {"model": FLAT, "loss": nn.MSELoss(), "optimizer": lambda _: torch.optim.SGD(FLAT.parameters())},
            "trains a copy",
        ),
        ({"lr": 0.1}, "no setting 'lr'"),
        ({"optimizer": GradientDescent(momentum=0.9)}, "no setting 'momentum'"),
        ({"steps": 2.5}, "whole number"),
    ],
)
def test_parts_that_do_not_fit_are_refused_with_the_reason(settings, message):
    with pytest.raises(fedsgd.SettingError, match=message):
        train(**settings)


def test_a_networkx_graph_names_the_number_of_agents():
    summary = train(
        LogisticRegression(), SyntheticClasses(rows=3), cooperation=TokenWalk(nx.karate_club_graph())
    ).summary
    assert (summary["graph"]["agents"], summary["graph"]["edges"]) == (34, 78)


def test_the_framework_imports_neither_models_nor_datamodules():
    code = (
        "import sys, fedsgd; fedsgd.train; print([*{'fedsgd.models', 'fedsgd.datamodules'} & {*sys.modules}])"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
