"""One daemon serves most tests, on RECURD_TEST_DEVICE. Each test has a model of its own."""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest
from disks import small_disk  # noqa: F401
from fleets import fleet, s3_server  # noqa: F401
from support import DEVICE, LAYER, WIDE

import recurd

# Where Triton is installed, transformers would give its kernels the reference models' CPU tensors.
sys.modules["fla"] = None

_numbers = itertools.count()


@pytest.fixture(scope="session")
def client() -> Iterator[recurd.Client]:
    with recurd.serve(device=DEVICE, device_memory="1G") as client:
        yield client


@pytest.fixture
def own_client() -> Iterator[recurd.Client]:
    """For a test that freezes or kills its daemon."""
    with recurd.serve(device="cpu", device_memory="64M") as client:
        yield client


@pytest.fixture
def name() -> str:
    return f"test-{next(_numbers)}"


@pytest.fixture
def model(client: recurd.Client, name: str) -> recurd.Model:
    return client.define(name, [LAYER, LAYER, WIDE])


@pytest.fixture
def fresh(model: recurd.Model) -> Callable[[], recurd.Sequence]:
    return lambda: model.open(f"{model.name}/{next(_numbers)}", mode="new")


@pytest.fixture
def sequence(fresh: Callable[[], recurd.Sequence]) -> recurd.Sequence:
    return fresh()


@pytest.fixture(scope="session")
def torch() -> Any:
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def gpu(torch: Any) -> str:
    """Skips the test unless there is a GPU to use."""
    if DEVICE == "cpu" or (DEVICE == "auto" and not torch.cuda.is_available()):
        pytest.skip("needs a GPU")
    device = "cuda:0" if DEVICE == "auto" else DEVICE
    torch.cuda.set_device(device)
    return device


@pytest.fixture(params=["cpu", "gpu"])
def device(request: pytest.FixtureRequest, torch: Any) -> str:
    return "cpu" if request.param == "cpu" else str(request.getfixturevalue("gpu"))
