"""`torch_task` and `cupy_task` against the libraries themselves, on the host and on a real GPU."""

import gc
import sys
import weakref
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from support import is_gpu, python, run, same

from runtime import KernelError, cupy_task, read, torch_task, write
from runtime.tasks.weights import weights_of
from scheduler import Graph

torch = pytest.importorskip("torch")
both_ways = pytest.mark.parametrize("capture", [True, False])


@pytest.fixture
def device(real):
    """PyTorch's name for the runner's."""
    if is_gpu(real) and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the GPU")
    torch.manual_seed(0)
    return "cuda" if is_gpu(real) else "cpu"


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def eager(function, x, device):
    with torch.no_grad():
        return function(torch.tensor(x, device=device)).cpu().numpy()


def applying(function, shape=(4,), result=(4,), dtype="float32", task=torch_task, capture=True):
    """With a first axis that varies."""
    g = Graph()
    n = g.size(max=8)
    x, y = g.input("x", (n, *shape), "float32"), g.zeros((n, *result), dtype)
    g.add(task(function, x, out=y, capture=capture), name="model")
    g.output("y", y)
    return g


@both_ways
async def test_a_model_matches_eager_pytorch_at_every_size(real, device, capture):
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(144, 10)
    model = nn.Sequential(*layers).to(device).eval()
    plan = await applying(model, (3, 8, 8), (10,), capture=capture).compile(real, instances=2)
    for count in (3, 8, 1, 3, 0):
        x = numbers(count, 3, 8, 8)
        np.testing.assert_allclose((await plan(x=x))["y"], eager(model, x, device), atol=1e-3)
        with torch.no_grad():
            model[4].bias += 1
        if is_gpu(real):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    assert (plan.memory.libraries > 0) == (capture and is_gpu(real))


async def test_a_compiled_model(real, device):
    model = torch.nn.Linear(4, 4).to(device)
    compiled = torch.compile(model, backend="inductor" if is_gpu(real) else "eager")
    plan = await applying(compiled).compile(real, instances=1)
    for x in numbers(8, 4), numbers(3, 4):
        np.testing.assert_allclose((await plan(x=x))["y"], eager(model, x, device), atol=1e-3)
    assert model.weight.data_ptr() in weights_of([compiled])


@both_ways
async def test_tuples_other_arguments_and_views(real, device, mode, capture):
    def best(x, rows, k, options):
        assert not torch.is_grad_enabled() and rows == len(x)
        return torch.fft.rfft(x).abs().topk(k, **options)

    g = Graph()
    x = g.input("x", (n := g.size(max=8), 16), "float32")
    values, places = g.zeros((3, n), "float32"), g.zeros((n, 3), "int64")
    arguments = (x * 2)[:, ::-1], n, 3, {"largest": False}
    g.add(torch_task(best, *arguments, out=(values.T, places), capture=capture))
    g.output("values", values)
    g.output("places", places)
    result = await (await g.compile(real, mode=mode))(x=(x := numbers(5, 16)))
    spectrum = abs(np.fft.rfft(2 * x[:, ::-1]))
    same(result["places"], spectrum.argsort()[:, :3])
    np.testing.assert_allclose(result["values"].T, np.sort(spectrum)[:, :3], atol=1e-3)


@both_ways
async def test_changing_an_argument_harms_nobody(real, device, capture):
    g, values = Graph(), numbers(4)
    x, array = g.input("x", 4, "float32"), await real.array(values)
    sources = x, g.constant(values), array, x + 0, (x + 0)[None].broadcast_to((1, 4))[0]
    outs = tuple(g.zeros(4, "float32") for _ in sources)
    g.add(torch_task(lambda *xs: [x.neg_() for x in xs], *sources, out=outs, capture=capture))
    g.output("negated", np.stack(outs))
    g.output("kept", np.stack(sources[:4]))
    plan = await g.compile(real, instances=1)
    for _ in range(2):
        result = await plan(x=values)
        same(result["negated"], -np.stack([values] * 5))
        same(result["kept"], np.stack([values] * 4))


async def test_on_a_queue_results_may_replace_arguments(real, device):
    a, b = await real.array([1, 2]), await real.array([3, 4])
    await run(real, torch_task(lambda a, b: (b, a), read(a, copy=False), b, out=(a, b)))
    assert [*await a.numpy(), *await b.numpy()] == [3, 4, 1, 2]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[:1], ValueError, r"shape \(1, 4\), and `out` has \(8, 4\)"),
        (lambda x: x.double(), TypeError, "float64, and `out` is float32"),
        (lambda x: x.to(torch.float8_e5m2), TypeError, "float8_e5m2, and `out` is float32"),
        (lambda x: None, TypeError, "NoneType .* torch.Tensor"),
        (lambda x: (x, x), TypeError, "tuple .* torch.Tensor"),
    ],
)
async def test_a_wrong_result_is_an_error(real, device, function, error, message):
    with pytest.raises(error, match=message) as raised:
        await applying(function).run(real, x=numbers(8, 4))
    assert "'model'" in raised.value.__notes__[0]


async def test_a_tuple_is_checked_whole(real, device):
    a, b = real.zeros(2, "int64"), real.zeros(2, "int64")
    for function in lambda x: x + 1, lambda x: (x + 1,), lambda x: (x + 1, x / 2):
        with pytest.raises(TypeError, match=r"tuple of 2|out\[1\]"):
            await run(real, torch_task(function, real.zeros(2, "int64"), out=(a, b)))


def test_bad_arguments_are_refused_at_once():
    g = Graph()
    x, y = g.input("x", 4, "float32"), g.zeros(4, "float32")

    async def later(x):
        pass

    for error, message, function, argument, out in [
        (TypeError, "function first", x, x, y),
        (TypeError, "async", later, x, y),
        (TypeError, "only read", abs, write(y), y),
        (TypeError, "tuple of buffers", abs, x, np.zeros(4)),
        (ValueError, "read-only", abs, y, x),
        (ValueError, "reversed", abs, x, y[::-1]),
        (ValueError, "overlap", abs, x, (y[:3], y[2:])),
    ]:
        with pytest.raises(error, match=message):
            torch_task(function, argument, out=out)


GLOBAL_WEIGHT = torch.ones(2)


def test_weights_are_found_however_a_function_reaches_them():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return [GLOBAL_WEIGHT for _ in x]

    model, settings = Model(2, 2), ModuleType("settings")
    model.register_buffer("buffer", torch.ones(2))
    model.tables = {"plain": [torch.ones(2)]}
    closed, default, bound, settings.scale, settings.unused = (torch.ones(2) for _ in range(5))
    in_module = eval("lambda: settings.scale", {"settings": settings, "__name__": "user"})

    def function(bound, x, default=default):
        return model.forward(x), closed, in_module

    found = weights_of([partial(function, bound)])
    reached = [*model.state_dict().values(), *model.tables["plain"], GLOBAL_WEIGHT, settings.scale]
    assert set(found) == {each.data_ptr() for each in (*reached, closed, default, bound)}
    storage = weakref.ref(model.weight.untyped_storage())
    del reached
    model.double()
    gc.collect()
    assert storage() is not None
    del found
    assert storage() is None


def test_neither_library_is_imported_until_it_is_asked_for(tmp_path):
    script = "import runtime, scheduler, sys; assert not {'torch', 'cupy'} & set(sys.modules)"
    assert python(script, tmp_path).returncode == 0


async def test_a_build_for_the_host_alone_is_named(simulated):
    if torch.cuda.is_available():
        pytest.skip("this build has a GPU")
    with pytest.raises(RuntimeError, match="cannot use the GPU"):
        await applying(abs).compile(simulated)


@pytest.mark.parametrize(
    "function",
    [lambda x: x * x.sum().item(), lambda x: x * x[x > 0].sum(), lambda x: x + 0 * x.normal_()],
)
async def test_real_work_that_cannot_be_recorded(gpu, device, function):
    with pytest.raises(KernelError, match=r"(?s)'model'.*capture=False"):
        await applying(function).compile(gpu)
    await applying(function, capture=False).run(gpu, x=numbers(3, 4))
    same((await applying(abs).run(gpu, x=(x := numbers(3, 4))))["y"], abs(x))


async def test_real_shapes_survive_a_full_cache(gpu, device, monkeypatch):
    monkeypatch.setattr("scheduler.execution.recording_instance._MOST_EXECUTABLES", 3)
    plan = await applying(model := torch.nn.Linear(4, 4).to(device)).compile(gpu, instances=1)
    for count in [*range(1, 9), 7, 8]:
        torch.cuda.empty_cache()
        x = numbers(count, 4)
        np.testing.assert_allclose((await plan(x=x))["y"], eager(model, x, device), atol=1e-3)


@both_ways
async def test_real_cupy(real, capture):
    cupy = pytest.importorskip("cupy")
    g = applying(lambda x: abs(cupy.fft.fft(x)), task=cupy_task, capture=capture)
    plan = await g.compile(real, instances=2)
    for x in numbers(8, 4), numbers(3, 4), numbers(8, 4):
        cupy.get_default_memory_pool().free_all_blocks()
        np.testing.assert_allclose((await plan(x=x))["y"], abs(np.fft.fft(x)), atol=1e-3)
    if capture and is_gpu(real):
        with pytest.raises(KernelError, match="capture=False"):
            await applying(lambda x: x @ x.T @ x, task=cupy_task).compile(real)


async def test_on_the_host_cupy_gets_copies(runner, monkeypatch):
    if is_gpu(runner):
        pytest.skip("a GPU shares its memory with CuPy")

    class OnGpu(np.ndarray):
        def get(self):
            return np.array(self)

    cupy = SimpleNamespace(ndarray=OnGpu, asarray=lambda x: x.copy().view(OnGpu))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    g = applying(lambda x: x.cumsum(1), task=cupy_task)
    same((await g.run(runner, x=(x := numbers(3, 4))))["y"], x.cumsum(1))
    with pytest.raises(TypeError, match=r"cupy\.ndarray"):
        await applying(np.array, task=cupy_task).run(runner, x=x)
