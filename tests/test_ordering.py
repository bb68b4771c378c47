import pytest
import torch
from helpers import assert_compiles_right


def everything(x, axis):
    size = x.shape[axis] if x.dim() else 1
    return (
        *x.sort(dim=axis, stable=True),
        *x.sort(dim=axis, stable=True, descending=True),
        x.sort(axis, True).values,
        x.argsort(dim=axis, stable=True),
        x.topk((size + 1) // 2, axis).values,
        x.topk(1, axis, largest=False).values,
        x.topk(1 + size // 5, axis).values,
        x.kthvalue(1 + size // 4, axis).values,
        x.kthvalue(size, axis, keepdim=True).values,
        x.median(axis).values,
        x.median(),
        x.cumsum(axis),
        x.clamp(max=1).cumprod(axis),
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((), 0), ((7,), 0), ((6, 3), 0), ((2, 5, 3), -2), ((4, 1), 1), ((77,), 0), ((35, 9), 0), ((5, 9), 0)],
)
def test_ordering_agrees_with_torch_on_ties_and_special_values(shape, axis):
    random = torch.Generator().manual_seed(len(shape))
    whole = torch.randint(-2, 3, shape, generator=random)
    special = torch.tensor([torch.nan, -torch.inf, 0.5, torch.inf, 1], dtype=torch.float64)[whole]
    assert_compiles_right(lambda *xs: [everything(x, axis) for x in xs], whole, special)


def test_places_and_distances_agree_with_torch():
    def function(x):
        distances = [torch.cdist(x, x[:3] + 1, p) for p in (1, 2, torch.inf)]
        return (
            x.topk(3, 0).indices,
            x.topk(9, 0, largest=False).indices,
            x.median(1).indices,
            x.median(0).indices,
            x.kthvalue(2).indices,
            distances,
        )

    assert_compiles_right(function, torch.randn(70, 4, generator=torch.Generator().manual_seed(0)).double())


@pytest.mark.parametrize("size", [33, 64, 65, 1500])
def test_values_of_any_spread_are_sorted_and_selected(size):
    random = torch.Generator().manual_seed(size)
    x = torch.randn(2, size, generator=random).double()
    x[1] = 2.0 ** (
        torch.randperm(size, generator=random).double() * 2000 / size - 1000
    )  # Halving is slowest.

    def function(x):
        return *x.sort(), *x.kthvalue(2), *x.topk(7)

    assert_compiles_right(function, x, rtol=0, atol=0)
