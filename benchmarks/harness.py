"""Rows of measurements: warming up, timing, comparing answers and judging targets."""

import asyncio
import gc
import inspect
import json
import os
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import anyio
import numpy as np

from benchmarks import ROOT
from benchmarks.peers import LIBRARIES, NAMES, ours, suits, usual
from benchmarks.replay import bare_replay
from runtime import Array, Runner
from scheduler import Graph

OURS = "anabranch"
GRAPH_ALONE = f"{OURS}, its graph alone"
SECONDS = 0.1  # of timing for each entry, unless the fewest samples take longer
FEWEST_SAMPLES = 5
COMPARED_VALUES = 1 << 20

# Each differs from the next in one thing, and the last from the default in the passes.
STAGES = {
    "one stream": {"streams": 1, "mode": "streams", "optimize": False},
    "streams": {"mode": "streams", "optimize": False},
    "replay": {"mode": "replay", "optimize": False},
}


class Entry(NamedTuple):
    """`role` is "ours", "awaited" or "inline" for a peer, or "other". Lower values are better."""

    role: str
    value: float | None
    note: str = ""


class Target(NamedTuple):
    wanted: str
    measured: str
    met: bool | None


class Row:
    """One piece of work at one size. Every contestant must give the answer that the first gave."""

    def __init__(
        self,
        bench,
        work,
        size=None,
        unit="µs",
        per=1,
        rtol=1e-3,
        atol=0,
        output=None,
        headline=False,
    ):
        self.bench, self.case, self.work, self.size, self.unit = bench, bench.case, work, size, unit
        self.per, self.rtol, self.atol, self.output = per, rtol, atol, output
        self.headline, self.entries, self.targets = headline, {}, []
        self.answer, self.broken = None, False

    def record(self, name, value, role="other"):
        self.entries[name] = Entry(role, value)

    @contextmanager
    def attempt(self, name, role="other"):
        """A failure inside is reported under `name`, and the run goes on."""
        try:
            yield
        except Exception as error:
            self.broken |= name.startswith(OURS) or isinstance(error, WrongAnswer)
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:100]
            self.entries[name] = Entry(role, None, cause)

    async def time(self, name, call, role="other", answer=lambda result: result):
        """Record the median time of `call()`, awaited if need be, for each of `per` items."""

        async def sample():
            start = time.perf_counter()
            if inspect.iscoroutine(result := call()):
                result = await result
            return time.perf_counter() - start, result

        async def samples(seconds, fewest):
            times, end = [], time.perf_counter() + seconds
            while len(times) < fewest or time.perf_counter() < end:
                result = None  # so that its memory can be used again
                took, result = await sample()
                times.append(took)
            await self.check(answer(result))
            return times

        with self.attempt(name, role):
            await samples(0, 1)  # which may compile
            if self.bench.quick:
                times = await samples(0, 1)
            else:
                slow = (await samples(SECONDS / 3, 1))[-1] > SECONDS
                times = await samples(SECONDS, 2 if slow else FEWEST_SAMPLES)
            self.record(name, 1e6 * statistics.median(times) / self.per, role)

    async def compile(self, g, **options):
        """For a case that calls the plan in a way of its own."""
        return await g.compile(self.bench.runner, **options)

    async def plan(self, g, inputs=None, name=OURS, clients=None, **options):
        """Time `await plan(**inputs)`. The answer is the row's `output`, or else all of them."""
        role = "ours" if name == OURS else "other"
        with self.attempt(name, role):
            async with await self.compile(g, **options) as plan:
                call = partial(plan, **inputs or {})
                call = partial(self.crowd, [call] * clients) if clients else call
                await self.time(name, call, role, self._answer_in)
                if name == OURS and self.entries[name].value and not clients:
                    await self._time_graph_alone(plan, await call())

    async def _time_graph_alone(self, plan, outputs):
        """The graph writes to the memory of `outputs`, which must still hold the answer."""
        with bare_replay(plan) as replay:
            if replay:
                await self.time(GRAPH_ALONE, replay)
        await self.check(self._answer_in(outputs))

    async def stages(self, g, inputs=None):
        """Time the plan without streams, then without replay, then without the passes."""
        for name, options in STAGES.items():
            await self.plan(g, inputs, f"{OURS}, {name}", **options)

    async def peers(self, work, only=NAMES, clients=None):
        """Time `work` in each chosen library, in each way of waiting that suits it."""
        for library, prepare in LIBRARIES.items():
            if not self.bench.wants(library) or not {library, library.split()[0]} & set(only):
                continue
            if library.startswith("numba") and not work.loops:
                continue
            if clients and library == "numba parallel":  # its pool serves one caller at a time
                continue
            with self.attempt(library):
                make = prepare(work, self.bench.gpu)
                lanes = [make() for _ in range(clients or 1)]
                for way in lanes[0].ways():
                    calls = [getattr(lane, way) for lane in lanes]
                    call = partial(self.crowd, calls) if clients else calls[0]
                    role = "inline" if way == "inline" else "awaited"
                    await self.time(f"{library}, {way}", call, role, lanes[0].to_numpy)

    async def blocking_peer(self, name, function):
        """Time a peer that is one blocking function, called inline and through `to_thread`."""
        await self.time(f"{name}, inline", function, "inline")
        await self.time(f"{name}, to_thread", partial(asyncio.to_thread, function), "awaited")

    async def compare(self, work, by_hand=None, stages=False, only=NAMES, clients=None):
        """Time the work's own function as a graph, and then in the peers.

        `by_hand(g, *buffers)` builds the same of kernels, which the function should keep up with.
        """
        inputs = {f"input{k}": values for k, values in enumerate(work.uploaded)}
        arrays = [await self.bench.runner.array(values) for values in work.resident]

        def graph(build):
            g = Graph()
            buffers = [g.input(name, values.shape, values.dtype) for name, values in inputs.items()]
            build(g, *buffers, *map(g.buffer, arrays))
            return g

        def from_function(g, *buffers):
            g.output("result", work.function(ours(g), *buffers), "host" if work.fetch else "device")

        await self.plan(g := graph(from_function), inputs, clients=clients)
        if by_hand:
            await self.plan(graph(by_hand), inputs, f"{OURS}, kernels by hand", clients)
            self.target(0.9, "the same as kernels by hand", "by hand")
        if stages:
            await self.stages(g, inputs)
        await self.peers(work, only, clients)

    def fastest(self, *words, role=None):
        """The name and value of the best entry that has one of these words in its name."""
        found = [
            (entry.value, name)
            for name, entry in self.entries.items()
            if entry.value is not None
            and role in (None, entry.role)
            and (not words or any(word in name for word in words))
        ]
        return min(found)[::-1] if found else (None, None)

    def ratio(self, *words, role=None, of=OURS):
        """How many times better we are than that entry."""
        _, theirs = self.fastest(*words, role=role)
        ours = self.entries.get(of, Entry("ours", None)).value
        return theirs / ours if ours and theirs else None

    def target(self, times, text, *words, role=None, of=OURS):
        ratio = self.ratio(*words, role=role, of=of)
        measured = "not measured" if ratio is None else f"{ratio:.2f}x"
        self.targets.append(Target(f"{times:.3g}x {text}", measured, ratio and ratio >= times))

    def limit(self, text, value, most):
        self.targets.append(Target(f"{text} at most {most:g}", f"{value:.3g}", value <= most))

    def _answer_in(self, outputs):
        values = [outputs[self.output]] if self.output else list(outputs.values())
        return np.stack(values) if len(values) > 1 else next(iter(values), None)

    async def crowd(self, calls):
        """Make `per` calls in all, from one task for each of `calls`."""

        async def client(call):
            for _ in range(self.per // len(calls)):
                if inspect.iscoroutine(result := call()):
                    result = await result
            return result

        return (await asyncio.gather(*map(client, calls)))[-1]

    async def check(self, answer):
        if answer is None:
            return
        values = np.ravel(await answer.numpy() if isinstance(answer, Array) else answer)
        values = values[:: (values.size // COMPARED_VALUES) | 1].astype("float64")
        if self.answer is None:
            self.answer = values
        elif values.shape != self.answer.shape or not np.allclose(
            values, self.answer, self.rtol, self.atol
        ):
            raise WrongAnswer(f"{values[:3]}, where the first gave {self.answer[:3]}")


class WrongAnswer(Exception):
    pass


class Bench:
    """What a case is given: an open runner, the options, and a place for its rows."""

    row_type = Row

    def __init__(self, case, runner, chosen, quick):
        self.case, self.runner, self.quick = case, runner, quick
        self.gpu = runner.policy in ("cuda", "hip")
        self.chosen = usual(self.gpu) if chosen is None else chosen
        self.rng = np.random.default_rng(0)
        self.rows = []

    def wants(self, library):
        """Whether this peer was chosen, and suits the device."""
        return library.split()[0] in self.chosen and suits(library, self.gpu)

    def row(self, work, size=None, **options):
        """`size` is "small", "medium" or "large" for a row that counts towards the whole suite.

        The report leads with the dozen that are a `headline`: one for each kind of work.
        """
        gc.collect()
        self.rows.append(row := self.row_type(self, work, size, **options))
        return row

    def sizes(self, quick, **classes):
        """Pairs of a class and a size. A class may have a list of sizes."""
        if self.quick:
            return [("small", quick)]
        return [
            (name, size)
            for name, sizes in classes.items()
            for size in (sizes if isinstance(sizes, list) else [sizes])
        ]

    def random(self, shape):
        return self.rng.random(shape, "float32")


async def run_case(name, function, policy, chosen, quick):
    """The case's rows. It has a runner of its own, so that it inherits no pool and no fault."""
    async with Runner(policy) as runner:
        bench = Bench(name, runner, chosen, quick)
        rest = Row(bench, f"the rest of {name}")
        with rest.attempt(OURS, "ours"):
            await function(bench)
    return bench.rows + [rest] * rest.broken


async def in_new_process(function, *arguments, environment=None):
    """Await `function(*arguments)` in a fresh interpreter. Arguments and result are plain data."""
    script = (
        f"import asyncio, json; from {function.__module__} import {function.__name__} as f\n"
        f"print(json.dumps(asyncio.run(f(*{arguments!r}))))"
    )
    done = await anyio.run_process(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | (environment or {}), check=False
    )
    if done.returncode:
        raise RuntimeError(done.stderr.decode().strip().rpartition("\n")[2])
    return json.loads(done.stdout.splitlines()[-1])
