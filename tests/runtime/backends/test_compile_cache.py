"""The disk cache, and the choice of a host compiler."""

import importlib.util
import stat
import subprocess
import sys

import numpy as np
import pytest
from oracle import load, on_device
from samples import ANYWHERE

from runtime import DeviceError, KernelError, Runner
from runtime.backends.cache import compiled
from runtime.backends.host.compiler import HostCompiler
from runtime.backends.interface import host_target


class Counting:
    def __init__(self, identity="one"):
        self.identity, self.calls = identity, 0

    def compile(self, source):
        self.calls += 1
        return f"{self.identity} {source}".encode()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "anabranch"


def test_entries_are_private_and_keyed_on_compiler_and_source(cache):
    one, two = Counting(), Counting("two")
    results = [compiled(*each) for each in ((one, "a"), (one, "b"), (two, "a"), (one, "a"))]
    assert (results, one.calls) == ([b"one a", b"one b", b"two a", b"one a"], 2)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())]
    assert modes == [0o700, 0o600, 0o600, 0o600]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(cache, damage):
    compiler = Counting()
    compiled(compiler, "a")
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiled(compiler, "a") for _ in range(2)] == [b"one a"] * 2
    assert compiler.calls == 2


def test_an_unusable_cache_is_passed_by(cache):
    cache.write_text("a file where the directory should be")
    assert compiled(Counting(), "a") == b"one a"
    cache.unlink()
    cache.mkdir()
    cache.chmod(0o777)
    assert compiled(Counting(), "a") == b"one a"
    assert not list(cache.iterdir())


def test_two_processes_fill_one_cache(cache):
    script = (
        "from runtime.backends.cache import compiled\n"
        "class Compiler:\n"
        "    identity = ''\n"
        "    def compile(self, source): return source.encode() * 20_000\n"
        "for k in range(200): assert compiled(Compiler(), str(k)) == str(k).encode() * 20_000\n"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(cache.iterdir())) == 200


async def test_a_kernel_defined_after_a_change_uses_the_new_code(tmp_path):
    text = (
        "STEP = {}\n@kernel\ndef apply(i, x): x[i] = helper(x[i])\ndef helper(v): return v {} STEP"
    )
    async with Runner("thread") as runner:
        for step, symbol, expected in ((2, "+", 7), (3, "+", 8), (3, "**", 125)):
            module = load(tmp_path, text.format(step, symbol))
            assert (await on_device(runner, module.apply, 1, np.array([5])))[0] == expected


def test_a_missing_compiler_names_the_fix(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(DeviceError, match=r"\$CXX names"):
        HostCompiler()
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(DeviceError, match=r"\.\[cpu\]"):
        HostCompiler()


async def test_fast_math_in_cxx_changes_no_result(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", f"{HostCompiler().name} -ffast-math")
    module = load(tmp_path, "@kernel\ndef cancel(i, x): x[i] = (x[i] + 1e20) - 1e20")
    async with Runner("thread") as runner:
        (x,) = await on_device(runner, module.cancel, 1, np.ones(1))
    assert x == (1 + 1e20) - 1e20


def test_a_failed_compile_gives_the_compilers_words():
    with pytest.raises(KernelError, match="no such thing"):
        HostCompiler().compile("#error no such thing")


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="needs the ziglang wheel")
async def test_the_ziglang_wheel_serves_where_there_is_no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    compiler = HostCompiler()
    assert "zig" in compiler.name
    for command in ANYWHERE:
        assert compiled(compiler, command.program.source(host_target(1))).startswith(b"\x7fELF")
    module = load(tmp_path, "@kernel\ndef wave(i, x): x[i] = math.sin(x[i]) + math.floor(x[i])")
    async with Runner("thread") as runner:
        (x,) = await on_device(runner, module.wave, 100, np.arange(100.0))
    np.testing.assert_allclose(x, np.sin(np.arange(100)) + np.arange(100))
