"""Forks, exits and faults, each in a process of its own."""

import textwrap

import pytest
from support import python

PRELUDE = """
import os, sys, warnings, anyio, numpy as np, simulator
from support import bump, closed_gate, run
from runtime import DeviceError, RawKernel, Runner, host_task
from scheduler import Graph

policy = sys.argv[1]
simulator.install()
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
g = Graph()
g.add(bump.command(2, t := g.zeros(2, "int64")))
g.output("t", t)
"""


def output(script, directory, policy):
    result = python(PRELUDE + textwrap.dedent(script), directory, policy)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_child_forked_before_a_runner_opens_works(tmp_path, policy):
    script = """
        async def main():
            async with Runner(policy) as runner:
                print((await g.run(runner))["t"], flush=True)

        if os.fork():
            os.wait()
        anyio.run(main)
    """
    assert output(script, tmp_path, policy) == ["[1 1]"] * 2


def test_a_child_forked_with_a_runner_open_gets_a_clear_error(tmp_path, policy):
    script = """
        async def open_plan():
            return await g.compile(await Runner(policy).__aenter__())

        async def use(plan):
            try:
                print((await plan())["t"], flush=True)
            except DeviceError as error:
                print("fork" in str(error), plan.runner.healthy, flush=True)
            await plan.runner.aclose()

        plan = anyio.run(open_plan)
        if os.fork():
            os.wait()
        anyio.run(use, plan)
    """
    assert output(script, tmp_path, policy) == ["True False", "[1 1]"]


def test_a_process_exits_cleanly_with_work_in_flight(tmp_path, policy):
    script = """
        async def main():
            global runner
            runner = await Runner(policy).__aenter__()
            plan, queue = await g.compile(runner), runner.queue()
            async with closed_gate(runner) as gate:
                pass
            gate.close()
            await queue.submit(gate.command())
            await queue.submit(host_task(print, "never"))
            await plan.submit()

        anyio.run(main)
        print("left")
    """
    assert output(script, tmp_path, policy) == ["left"]


def test_a_kernel_that_faults_fails_every_waiter_and_the_runner_closes(tmp_path, policy):
    if policy == "thread":
        pytest.skip("only a RawKernel can fault, and the host runs none")
    script = """
        wild = RawKernel('extern "C" __global__ void wild(long long* p) { *p = 1; }', "wild")

        async def wait(queue):
            try:
                await queue
            except DeviceError:
                print("failed")

        async def main():
            async with Runner(policy) as runner:
                await run(runner, wild.command(1, 1, runner.zeros(1, "int64")))
                async with closed_gate(runner) as gate, anyio.create_task_group() as tasks:
                    for _ in range(3):
                        await (queue := runner.queue()).submit(gate.command())
                        tasks.start_soon(wait, queue)
                    await runner.queue().submit(wild.command(1, 1, 8))
                print(runner.healthy)

        anyio.run(main)
    """
    assert output(script, tmp_path, policy) == ["failed"] * 3 + ["False"]
