import gc
import os
from pathlib import Path

import hypothesis
import pytest
import torch

# No fight over cores between test processes. They inherit this in time for NumPy, which reads it on import.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

if not torch.cuda.is_available():  # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "1"

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory, worker_id):
    """No kernels from elsewhere."""
    own = tmp_path_factory.getbasetemp()
    os.environ["FEDSGD_CACHE"] = str((own if worker_id == "master" else own.parent) / "kernels")


@pytest.fixture
def libsvm():
    if not (SHARED_DATA / "libsvm").is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA / "libsvm"


@pytest.fixture
def shared():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="module", autouse=True)
def little_to_collect():
    """Otherwise each collection of garbage walks through all that the libraries have made."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would list its frozen objects as leaks.
