"""Fixtures that run a test on every device present, and on each set of kernels that a GPU has."""

import contextlib

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from torch.nn.attention import SDPBackend, sdpa_kernel

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws literals from whichever of our modules are loaded, so a seed alone would not fix the examples.
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = providers.Constants


def _gpu_targets():
    if not torch.cuda.is_available():
        return []
    from support.families import tiled_families

    return ["cuda", *(f"cuda_{family}" for family in tiled_families())]


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    marked = metafunc.definition.get_closest_marker
    gpus = _gpu_targets()[:1] if marked("one_family") else _gpu_targets()
    targets = [pytest.param(target, marks=pytest.mark.gpu) for target in gpus]
    metafunc.parametrize("device", (targets or ["cuda"]) if marked("gpu") else ["cpu", *targets], indirect=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device(request):
    """The name of a device, "cpu" or "cuda". Its generator is seeded and its kernel family chosen."""
    from support.families import in_tiles  # Here, so that the emulator's tests run without the library.

    torch.manual_seed(0)
    name, _, family = request.param.partition("_")
    with in_tiles(family) if family else contextlib.nullcontext():
        yield name


@pytest.fixture
def efficient():
    """Enables sdpa_memeff and allows only the efficient backend."""
    import sdpa_memeff

    with sdpa_memeff.enabled(), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        yield


@pytest.fixture
def deterministic(request):
    """Turns on PyTorch's deterministic mode. Its parameter, if any, is `warn_only`."""
    torch.use_deterministic_algorithms(True, warn_only=getattr(request, "param", False))
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def make(device):
    """Makes seeded inputs on the device."""
    from support import Inputs

    return Inputs(device)


@pytest.fixture(autouse=True)
def _priority_order_is_restored():
    """On leaving, sdpa_kernel(set_priority=True) does not always put back the order that it found."""
    order = torch._C._get_sdp_priority_order()
    yield
    torch._C._set_sdp_priority_order(order)
