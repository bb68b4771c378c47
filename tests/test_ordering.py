import pytest
import torch
from helpers import assert_compiles_right, run_on

from fedsgd.engines.refusal import Untraceable


def everything(x, axis):
    size = x.shape[axis] if x.dim() else 1
    return (
        *x.sort(dim=axis, stable=True),
        *x.sort(dim=axis, stable=True, descending=True),
        x.sort(axis, True).values,
        x.argsort(dim=axis, stable=True),
        x.topk((size + 1) // 2, axis).values,
        x.topk(1, axis, largest=False).values,
        x.kthvalue(size, axis, keepdim=True).values,
        x.median(axis).values,
        x.median(),
        x.cumsum(axis),
        x.cumprod(axis),
    )


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((7,), 0), ((6, 3), 0), ((2, 5, 3), -2), ((4, 1), 1)])
def test_ordering_agrees_with_torch_on_ties_and_special_values(shape, axis):
    random = torch.Generator().manual_seed(len(shape))
    whole = torch.randint(-2, 3, shape, generator=random)
    special = torch.tensor([torch.nan, -torch.inf, 0.5, torch.inf, 1], dtype=torch.float64)[whole]
    assert_compiles_right(lambda *xs: [everything(x, axis) for x in xs], whole, whole * 0.3, special)


def test_places_and_distances_agree_with_torch():
    def function(x):
        distances = [torch.cdist(x, x[:3] + 1, p) for p in (1, 2, torch.inf)]
        return x.topk(3, 0).indices, x.median(1).indices, x.kthvalue(2).indices, distances

    assert_compiles_right(function, torch.randn(30, 4, generator=torch.Generator().manual_seed(0)).double())


def test_a_long_sort_is_left_to_another_engine():
    with pytest.raises(Untraceable, match="sorts more than 1,024"):
        run_on("fused", lambda x: x.sort().values, torch.rand(1025))
