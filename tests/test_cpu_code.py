"""The CPU's vector code at awkward sizes: tiles, rows run together, turns side by side and short loops."""

import pytest
import torch
from helpers import assert_compiles_right, run_on
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsgd import Experiment
from fedsgd.datamodules import SyntheticLinear
from fedsgd.engines import Table, draw, each, loop
from fedsgd.engines.cpu import jit
from fedsgd.engines.primitives import machine
from fedsgd.errors import FedSGDError
from fedsgd.models import LinearRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import Shuffled


def whole_numbers(*shape, dtype=torch.float64):
    """Their sums are exact in any order."""
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def reductions(x, y):
    stacked = torch.stack([x, -2 * x])
    return (
        x @ y,
        x @ y.t().contiguous().t(),
        x.t() @ x,
        x @ y[:, 0],
        stacked @ y,
        stacked.amax(-1),
        stacked.square().sum((1, 2)),
        (x > 8).any(1),
        y.long().amin(0),
        x.square().sum(),
    )


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"), [(16, torch.float64), (32, torch.float32), (64, torch.float64)], ids=str
)
@settings(max_examples=4)
@given(rows=st.integers(2, 15), inner=st.sampled_from([3, 9, 17, 71, 300]), columns=st.integers(2, 75))
def test_reductions_are_exact_at_every_vector_width(vector_bytes, dtype, rows, inner, columns):
    x, y = whole_numbers(rows, inner, dtype=dtype), whole_numbers(inner, columns, dtype=dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_vector_bytes", lambda features: vector_bytes)
        torch.testing.assert_close(
            run_on("fused", reductions, x, y), run_on("eager", reductions, x, y), rtol=0, atol=0
        )


def one_turn(table, k):
    """Every kind of single number: drawn, looked up, summed, and passed through each series."""
    source = draw("test", k, 0)
    row = table[source.integers(len(table))]
    own = row * source.normal()
    total = (own * row).sum() + own[source.integers(len(row))] + own.amax()
    return torch.stack(
        [total, total.sigmoid(), total.abs().log(), total.tanh(), total.float().cos().double()]
    )


@pytest.mark.parametrize(("turns", "features"), [(2, 3), (7, 9), (16, 2), (37, 21)])
def test_a_turn_rounds_the_same_beside_others_as_alone(turns, features):
    table = whole_numbers(11, features) / 7
    together = run_on("fused", lambda table: each(turns, lambda k: one_turn(table, k)), table)

    def in_order(table):
        rows = torch.arange(turns)[:, None]
        start = table.new_zeros(turns, 5)
        return loop(
            turns + (table[0, 0] > 9), lambda k, x: torch.where(rows == k, one_turn(table, k), x), start
        )

    assert torch.equal(together, run_on("fused", in_order, table))
    torch.testing.assert_close(together, run_on("eager", in_order, table), rtol=1e-6, atol=1e-6)


def test_one_turn_among_many_can_stop_the_kernel():
    def look_up(x, places):
        return each(16, lambda k: x[places[k]].exp())

    with pytest.raises(FedSGDError, match="out of range"):
        run_on("fused", look_up, whole_numbers(3), 3 * (torch.arange(16) == 13))


@pytest.mark.parametrize("turns", [0, 1, 3, 5])
def test_short_loops_and_stacked_results_keep_values_that_are_still_needed(turns):
    def shift(rows):
        return each(len(rows), lambda k: rows[k - 1] + k)

    def step(_, pair):
        x, y = loop(turns, lambda i, pair: (pair[1] + i, pair[0].flip(0)), pair)
        return shift(pair[0]) - x, shift(shift(y))

    def rounds(x, y):
        return (
            loop(6, step, (x, y)),
            loop(6, lambda _, x: shift(x), x),
            loop(6, lambda _, x: shift(shift(x)), y),
        )

    assert_compiles_right(rounds, whole_numbers(5, 3), whole_numbers(5, 3) ** 2, rtol=0, atol=0)


def test_a_chain_that_uses_each_value_twice_compiles_at_once():
    def chain(x):
        for _ in range(28):
            x = x + x.abs()
        return x.sum()

    assert_compiles_right(chain, whole_numbers(12, 12), rtol=0, atol=0)


def test_a_lone_run_is_written_once(monkeypatch):
    texts, load = [], jit._load
    monkeypatch.setattr(jit, "_load", lambda text, processor: texts.append(text) or load(text, processor))
    run_on("fused", torch.sqrt, whole_numbers(2).abs())
    assert [text.count("= call <2 x double> @llvm.sqrt") for text in texts] == [1]


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_looking_ahead_follows_a_change_of_the_batch_size(engine):
    class Unhurried(Shuffled):
        def prepare(self, sizes):
            pass

    def weights(sampler):
        settings = {"optimizer": GradientDescent(lr=0.1), "steps": 40, "points": 1, "metrics": []}
        experiment = Experiment(LinearRegression(), sampler=sampler, engine=engine, **settings)
        simulation = experiment.prepare(SyntheticLinear(3, rows=11))
        simulation.advance()
        for size in (2, 5, 40, 2):
            sampler.batch_size, simulation.block_steps = size, 10
            simulation.advance()
        return simulation.weights

    torch.testing.assert_close(weights(Shuffled(2)), weights(Unhurried(2)), rtol=0, atol=1e-12)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_integers_of_any_size_round_to_the_nearest_double(vector_bytes, monkeypatch):
    monkeypatch.setattr(jit, "_vector_bytes", lambda _: vector_bytes)
    words = torch.randint(-(2**63), 2**63 - 1, (640,), generator=torch.Generator().manual_seed(0))
    edges = torch.tensor([0, -1, 2**31, -(2**32), 2**53 + 1, 2**53 + 3, -(2**53) - 1, 2**63 - 1, -(2**63)])
    whole = torch.cat([edges, words >> torch.arange(640) % 64])
    assert_compiles_right(lambda x: (x.double(), 1 / x.double()), whole, rtol=0, atol=0)


@pytest.mark.parametrize(("runs", "threads"), [(2, 2), (7, 3), (34, 2), (1001, 3)])
def test_threads_do_each_run_once_and_report_the_first_failure(runs, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    total = Table("total", 1)

    def program(failing):
        run = machine().require(machine().run, (machine().run != runs - 1) | ~failing, "it is the last")
        total.write(0, total.read(0) + machine().require(run + 1, (run != 0) | ~failing, "it is the first"))
        return total.read(0)

    total.write(0, torch.tensor(0))
    assert run_on("fused", program, torch.tensor(False), runs=runs).tolist() == [*range(1, runs + 1)]
    with pytest.raises(FedSGDError, match="it is the first"):
        run_on("fused", program, torch.tensor(True), runs=runs)
