"""A trained model's predictions, in the data's own terms."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedsgd.errors import SettingError
from fedsgd.objective import copy_of

_ROWS_AT_ONCE = 1024


@torch.no_grad()
def predictions(model: nn.Module, labels: list[Any] | None, chunks: Iterable[Tensor]) -> pd.DataFrame:
    """`prediction`, and each label's probability if the model has a method `probabilities(output)`."""
    model, task = copy_of(model).eval(), getattr(model, "task", None)
    dtype = next(model.parameters()).dtype
    parts = [model(rows.to(dtype)) for chunk in chunks for rows in chunk.split(_ROWS_AT_ONCE)]
    if not all(isinstance(part, Tensor) for part in parts):
        raise SettingError(f"To predict, {type(model).__name__} must give one tensor")
    output = torch.cat(parts)
    own = getattr(model, "predict", None)
    if labels is None:
        values = (own(output) if own else output).reshape(len(output), -1).numpy()
        names = (
            ["prediction"] if values.shape[1] == 1 else [f"prediction_{j}" for j in range(values.shape[1])]
        )
        return pd.DataFrame(values, columns=names)
    coded = own(output) if own else output if task == "binary" else output.argmax(-1)
    places = (coded > 0 if task == "binary" else coded).reshape(len(output)).long().numpy()
    shown = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
    shown = [False, True] if shown == ["False", "True"] else shown
    table = pd.DataFrame({"prediction": np.array(shown, dtype=object)[places]}).infer_objects()
    if probabilities := getattr(model, "probabilities", None):
        table[[f"probability_{label}" for label in shown]] = probabilities(output).numpy()
    return table
