"""The compiled primitives against their eager definitions."""

import multiprocessing

import pytest
import torch
from helpers import assert_batches_right, assert_compiles_right, run_on
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsgd import SettingError
from fedsgd.engines import Table, branching, draw, each, loop, when
from fedsgd.engines.cpu import jit

# Each makes a new vector from two others. Together they tempt the compiler to reuse buffers wrongly.
MOVES = [
    lambda a, b, i: a,
    lambda a, b, i: (a + b).sin(),
    lambda a, b, i: a.flip(0) * 0.5 + b.cos(),
    lambda a, b, i: a.roll(1) - a.mean(),
    lambda a, b, i: a * b[0].tanh() + 0.1 * i.double(),
    lambda a, b, i: torch.cat([b[1:], a[:1]]),
    lambda a, b, i: a.index_put((i.view(1) % len(a),), b.mean()),
    lambda a, b, i: when(b[0] > 0, lambda c: c.cos() + a, a),
    lambda a, b, i: loop(i % 3, lambda j, c: (c[1], (c[0] + b).sin()), (a, b))[0],
    lambda a, b, i: loop(2, lambda j, c: c.sin() + j, a) - a,
    lambda a, b, i: each(5, lambda k: loop(k % 2 + i % 2, lambda j, c: (c * b).cos(), a), summed=True) / 5,
    lambda a, b, i: each(6, lambda k: loop(2, lambda j, c: c.sin() + k, a))[i % 6] / 6,
    lambda a, b, i: b[0].expand(len(a)),
]


PROGRAMS = {
    "moves": st.lists(
        st.tuples(st.integers(0, len(MOVES) - 1), st.integers(0, 20), st.integers(0, 20)),
        min_size=1,
        max_size=7,
    ),
    "kept": st.tuples(*[st.integers(0, 20)] * 3),
    "size": st.sampled_from([2, 5, 19, 90]),
}


def program_of(moves, kept, size):
    """A function and its inputs."""

    def body(index, carry):
        values = list(carry)
        for move, first, second in moves:
            values.append(MOVES[move](values[first % len(values)], values[second % len(values)], index))
        return tuple(values[-1 - place % len(values)] for place in kept)

    start = torch.randn(3, size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    return lambda x, n: loop(n, body, tuple(x)), start, torch.tensor(4)


@settings(max_examples=40)
@given(**PROGRAMS)
def test_random_programs_agree(moves, kept, size):
    assert_compiles_right(*program_of(moves, kept, size), rtol=1e-10, atol=1e-10)


@settings(max_examples=15)
@given(**PROGRAMS)
def test_random_programs_agree_in_lanes(moves, kept, size):
    assert_batches_right(*program_of(moves, kept, size), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("engine", ["eager", "batched", "fused"])
class TestMeaning:
    @pytest.mark.parametrize(("count", "expected"), [(0, [0, 1]), (-3, [0, 1]), (1, [1, 1]), (10, [55, 89])])
    def test_a_loop_takes_its_count_at_run_time(self, engine, count, expected):
        result = run_on(
            engine, lambda n: loop(n, lambda _, c: (c[1], c[0] + c[1]), (0, 1)), torch.tensor(count)
        )
        assert [int(value) for value in result] == expected

    def test_each_stacks_and_sums(self, engine):
        ids = torch.tensor([4, 0, 2, 9, 7])
        stacked, total = run_on(
            engine, lambda ids: (each(ids, lambda k: k * k), each(ids, lambda k: k * k, summed=True)), ids
        )
        assert stacked.tolist() == [[16, 0, 4, 81, 49]]
        assert total.item() == 150

    def test_reads_and_writes_keep_their_order(self, engine):
        table = Table("table", 2)

        def program(row):
            table.write(0, 1.0)
            table.write(1, 2.0)
            before = table.read(row)
            loop(3, lambda _, __: table.write(row, table.read(row) * 3), None)
            return before, table.read(row), table.read(0)

        assert [value.item() for value in run_on(engine, program, torch.tensor(1))] == [2, 54, 1]

    @pytest.mark.parametrize(("x", "expected"), [(-2.0, 2), (0.0, 7), (4.0, 0.25)])
    def test_python_branches_become_conditionals(self, engine, x, expected):
        def piecewise(value):
            if value < 0:
                return -value
            return value * 0 + (1 / value.item() if value != 0 else 7)

        assert run_on(engine, lambda value: branching(piecewise, value), torch.tensor(x)).item() == expected

    def test_a_carry_that_changes_shape_is_refused(self, engine):
        with pytest.raises(Exception, match="must keep its shapes"):
            run_on(engine, lambda x: loop(2, lambda _, c: c.sum(), x), torch.ones(3))


def test_an_outer_draw_cannot_be_used_in_a_loop():
    def program():
        source = draw("test", 0, 0)
        return loop(2, lambda _, total: total + source.uniform(), 0.0)

    with pytest.raises(SettingError, match=r"draw\.at"):
        run_on("eager", program)


@pytest.mark.parametrize("damage", ["truncate", "unwritable"])
def test_a_bad_cache_does_no_harm(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSGD_CACHE", str(tmp_path / "cache"))
    if damage == "unwritable":
        (tmp_path / "cache").write_text("a file where the folder should be")
    for _ in range(2):
        jit._load.cache_clear()
        assert run_on("fused", lambda x: x * 3, torch.tensor(2)).item() == 6
        for file in tmp_path.glob("cache/*"):
            file.write_bytes(file.read_bytes()[:100])


def test_processes_that_start_together_share_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSGD_CACHE", str(tmp_path))
    jit._load.cache_clear()
    context = multiprocessing.get_context("fork")
    together = context.Barrier(4)

    def triple():
        together.wait()
        assert run_on("fused", lambda x: x * 3, torch.tensor(2)).item() == 6

    processes = [context.Process(target=triple) for _ in range(4)]
    for act in (context.Process.start, context.Process.join):
        list(map(act, processes))
    assert [process.exitcode for process in processes] == [0] * 4
    assert [file.suffix for file in tmp_path.iterdir()] == [".kernel"]
