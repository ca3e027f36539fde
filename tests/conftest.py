"""One suite for every back end. Where there is no GPU, a simulated one stands in."""

import os
import zlib
from pathlib import Path

import pytest
import simulator
from simulator.rig import Rig

from runtime import Runner
from runtime.backends import VENDORS, backend

_HERE = Path(__file__).parent
_inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
os.environ["PYTHONPATH"] = os.pathsep.join(
    map(os.path.abspath, [_HERE, _HERE / "../src", *_inherited])
)
os.environ.setdefault("PYTEST_TIMEOUT", "180")  # unlike an option, harmless without the plugin
# Streams that share a hardware queue with a held one are held too.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("GPU_MAX_HW_QUEUES", "16")

SIMULATED = simulator.install()
GPUS = [policy for policy in VENDORS if backend(policy).present()]


def _policy(name):
    absent = name in VENDORS and name not in GPUS
    reason = f"no {name} device, and no bindings to simulate one with"
    return pytest.param(name, marks=[pytest.mark.skip(reason)] if absent else [])


@pytest.fixture(autouse=True)
def _simulated_device(request):
    """Each test has an order of work of its own, which ANABRANCH_TEST_SEED changes."""
    name = request.node.nodeid + os.environ.get("ANABRANCH_TEST_SEED", "")
    simulator.reset(zlib.crc32(name.encode()))
    yield
    assert simulator.violations() == []


@pytest.fixture(params=[_policy(name) for name in ("thread", *VENDORS)])
def policy(request):
    return request.param


@pytest.fixture
async def runner(policy, _simulated_device):
    watched = simulator.watch_thread(True)
    try:
        async with Runner(policy) as runner:
            yield runner
    finally:
        simulator.watch_thread(watched)


@pytest.fixture
def gpu(runner):
    if runner.policy not in VENDORS:
        pytest.skip("needs a GPU")
    return runner


@pytest.fixture
def real(runner):
    if runner.policy in SIMULATED:
        pytest.skip("other libraries cannot run on a simulated device")
    return runner


@pytest.fixture(params=["streams", "replay"])
def mode(request):
    return request.param


@pytest.fixture
def simulated(runner):
    if runner.policy not in SIMULATED:
        pytest.skip("needs a simulated device")
    return runner


@pytest.fixture(params=[_policy(name) for name in VENDORS])
def gpu_policy(request):
    return request.param


@pytest.fixture
def simulated_vendor(gpu_policy):
    if gpu_policy not in SIMULATED:
        pytest.skip("needs the simulator's controls")
    return gpu_policy


@pytest.fixture
def rig(gpu_policy):
    """A GPU behind the back-end interface alone. Closing it must release all that it made."""
    before = simulator.live()
    with Rig(gpu_policy) as rig:
        yield rig
    assert all(count <= before[kind] for kind, count in simulator.live().items())
