"""Opening a GPU: after a fork, beside another library's ROCm, and with old or missing parts."""

import shutil

import pytest
import simulator
from conftest import SIMULATED
from support import python

from runtime import DeviceError, Runner
from runtime.backends.gpu import hip, rocm


@pytest.fixture
def output_of(tmp_path):
    def run(script):
        # Python warns of any fork beside other threads.
        result = python(script, tmp_path, environment={"PYTHONWARNINGS": "ignore"})
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run


def simulating(policy):
    return pytest.mark.skipif(policy not in SIMULATED, reason=f"needs {policy} to be simulated")


def test_a_forked_child_is_told_to_spawn_and_leaves_the_driver_alone(gpu_policy, output_of):
    printed = output_of(f"""
        import os, simulator
        from runtime.errors import DeviceError
        from simulator.rig import Rig, vendor

        def in_child(*actions):
            if pid := os.fork():
                return os.waitpid(pid, 0)
            for action in actions:
                try:
                    print(action(), flush=True)
                except DeviceError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)

        simulator.install()
        in_child(lambda: Rig({gpu_policy!r}).__enter__().finish())
        rig = Rig({gpu_policy!r}).__enter__()
        launch, event = rig.kernel("store", rig.allocate(), 1), rig.mark()
        before = simulator.calls()
        in_child(
            vendor({gpu_policy!r}).present, vendor({gpu_policy!r}).devices,
            lambda: Rig({gpu_policy!r}),
            lambda: rig.main.launch(launch), event.done, rig.allocate, rig.graph,
            rig.__exit__, lambda: simulator.calls() == before,
        )
        # The parent goes on, and exits with work in flight.
        rig.main.launch(launch)
    """)
    assert printed.split() == ["None", *["True"] * 7, "None", "True"]


def test_missing_bindings_name_the_extra(gpu_policy, output_of):
    printed = output_of(f"""
        import sys
        sys.modules["cuda"] = sys.modules["rocm"] = None
        from runtime.backends.gpu import {gpu_policy} as vendor
        from runtime.errors import DeviceError

        assert vendor.present() in (True, False)
        for action in vendor.devices, lambda: vendor.open_device(0), lambda: vendor.compiler(""):
            try:
                action()
            except DeviceError as error:
                print(error)
    """)
    assert printed.count(f'pip install ".[{gpu_policy}]"') == 3


def test_bindings_without_a_gpu_are_not_a_gpu(simulated_vendor, output_of):
    printed = output_of(f"""
        from runtime.backends.gpu import {simulated_vendor} as vendor
        from runtime.errors import DeviceError

        try:
            vendor.open_device(0)
        except DeviceError as error:
            print(vendor.present(), error)
    """)
    assert printed.startswith("False no ")
    assert "GPU is visible" in printed


async def error_type(policy):
    with pytest.raises(DeviceError, match=r'Runner\("thread"\)') as caught:
        async with Runner(policy):
            pass
    return str(caught.value)


@simulating("cuda")
async def test_an_old_driver_gpu_or_binding_is_named_as_the_cause(monkeypatch):
    simulator.pose_as(12080, 90)
    assert "only CUDA 12.8: install NVIDIA's driver, release 580" in await error_type(None)
    simulator.pose_as(13000, 70)
    message = await error_type(None)
    assert "sm_70" in message and "7.5" in message and "newer" not in message
    simulator.pose_as(13000, 90)
    monkeypatch.setattr("cuda.bindings.driver.CUDA_VERSION", 12090)
    assert "cuda-python 12.9 cannot be used" in await error_type(None)


@simulating("hip")
async def test_an_old_hip_runtime_names_the_release_to_install(monkeypatch):
    monkeypatch.setattr(hip, "OLDEST_RUNTIME", 990_000_000)
    assert "HIP 6.3 is too old: install ROCm" in await error_type("hip")


def test_old_hip_bindings_are_not_called_missing(tmp_path, output_of):
    (folder := tmp_path / "hip_python-7.1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: hip-python\nVersion: 7.1.0\n")
    printed = output_of("""
        import sys
        sys.modules["rocm"] = None  # that release has the package `hip` alone
        from runtime.backends import open_device

        try:
            open_device("hip", 0)
        except RuntimeError as error:
            print(error)
    """)
    assert "hip-python 7.1.0 cannot be used" in printed and 'pip install ".[hip]"' in printed


@simulating("hip")
@pytest.mark.parametrize(
    "place", ["torch/lib/libamdhip64.so", "other.libs/libamdhip64-0a1b2c3d.so.6"]
)
def test_the_process_keeps_to_one_hip_runtime(tmp_path, output_of, place):
    (copy := tmp_path / place).parent.mkdir(parents=True)
    shutil.copy(rocm.library_path(rocm.RUNTIME), copy)
    (copy.parents[1] / "__init__.py").touch()
    printed = output_of(f"""
        import ctypes
        from runtime.backends import open_device

        if "torch" not in {place!r}:  # PyTorch may as well be imported later
            ctypes.CDLL({str(copy)!r})
        from runtime.backends.gpu import hip

        hip.HipDevice.compiler_for = staticmethod(lambda architecture: None)
        stream, priority = open_device("hip", 0).stream(-1), ctypes.c_int()
        theirs = ctypes.CDLL({str(copy)!r})
        theirs.hipStreamGetPriority(ctypes.c_void_p(stream.handle), ctypes.byref(priority))
        mapped = {{line.split()[-1] for line in open("/proc/self/maps") if "amdhip64" in line}}
        print(priority.value, *mapped)
    """)
    assert printed.split() == ["-1", str(copy)]
