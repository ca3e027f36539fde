"""`python -m runtime`."""

import sys

import pytest
from conftest import GPUS, SIMULATED
from support import python

from runtime import __main__, devices
from runtime.backends import VENDORS, backend
from runtime.backends.gpu import cuda, hip


@pytest.fixture
def no_gpus(monkeypatch):
    for policy in VENDORS:
        monkeypatch.setattr(backend(policy), "present", lambda: False)


async def report(capsys):
    status = await __main__.main()
    return status, capsys.readouterr().out


async def test_every_device_is_listed_and_the_default_is_named(capsys):
    status, text = await report(capsys)
    for device in devices():
        assert f"device    {device.id}: {device.name} ({device.architecture}" in text
    assert status == 0 and f"Runner() uses {[*GPUS, 'thread'][0]}:" in text


async def test_a_missing_driver_says_how_to_get_it(capsys, no_gpus):
    status, text = await report(capsys)
    for policy, advice in {"cuda": cuda.DRIVER_ADVICE, "hip": hip.ROCM_ADVICE}.items():
        assert advice in text or policy not in SIMULATED
    assert status == 0 and "Runner() uses thread:" in text


async def test_missing_bindings_and_a_missing_compiler_name_their_fixes(
    capsys, no_gpus, monkeypatch
):
    for module in ("cuda.bindings.driver", "rocm.bindings.hip"):
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, text = await report(capsys)
    assert all(f'pip install ".[{policy}]"' in text for policy in VENDORS)
    assert "compiler  unavailable: $CXX names 'no-such-compiler'" in text
    assert status == 1 and "Runner() fails: $CXX" in text


def test_it_runs_as_a_module(tmp_path):
    done = python("import runpy; runpy.run_module('runtime', run_name='__main__')", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].startswith("Runner() uses ")
