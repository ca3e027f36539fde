"""Count what each row's plan would cost an H100. It needs NVRTC, but no GPU."""

import argparse
import json
import re
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import cli
from tabulate import tabulate

from benchmarks import cases
from benchmarks.graphs import NEED_A_DEVICE, dry_run, graphs_of
from runtime.backends.cache import compiled
from runtime.backends.gpu.rtc import Nvrtc
from runtime.backends.interface import gpu_target
from runtime.concurrency.workers import CORES
from runtime.model.size import resolve
from scheduler.passes.chain import find_chains
from scheduler.planning.layout import PlanLayout

H100 = replace(gpu_target(132), graph_loops=True, early_launch=True, streams=8)
_INSTRUCTION_BYTES = 16
_SECTION = struct.Struct("<IIQQQQIIQQ")  # an ELF section's header
_EXECUTABLE = 4  # among its flags


class KernelCounts(NamedTuple):
    registers: int
    spilled: int
    """Bytes that it stores for want of registers."""
    instructions: int
    """In all of its machine code, whether a run reaches them or not."""


class Traffic(NamedTuple):
    launches: int
    """A call of another library counts as one."""
    nbytes: int
    """What they read and write, if each launch touches each element of its buffers once."""


class PlanCounts(NamedTuple):
    once: Traffic
    each_pass: Traffic
    """The bodies of its loops."""
    kernels: dict
    """The `KernelCounts` of each distinct program."""


class _Counter:
    """A compiler whose output is the counts, so that the cache of kernels can keep them."""

    def __init__(self):
        self._nvrtc = Nvrtc("sm_90", "--ptxas-options=-v")
        self.identity = f"{KernelCounts._fields}\n{self._nvrtc.identity}"

    def compile(self, source):
        cubin, log = self._nvrtc.compile_with_log(source)
        (registers,) = re.findall(r"Used (\d+) registers", log)
        first, *others = map(int, re.findall(r"(\d+) bytes spill stores", log))
        counts = int(registers), first + sum(others), _code_bytes(cubin) // _INSTRUCTION_BYTES
        return json.dumps(counts).encode()


def _code_bytes(cubin):
    start, count = struct.unpack_from("<40xQ12xH", cubin)
    sections = _SECTION.iter_unpack(cubin[start : start + count * _SECTION.size])
    return sum(size for _, _, flags, _, _, size, *_ in sections if flags & _EXECUTABLE)


@cache
def count_kernel(source):
    """A `DeviceError` if NVRTC is not installed."""
    return KernelCounts(*json.loads(compiled(_Counter(), source)))


def _bytes_in(buffers):
    """Overlapping views, such as a stencil's, and broadcast ones count as their storage at most."""
    sizes = Counter()
    for buffer in buffers:
        sizes[buffer.storage] += resolve(buffer.nbytes)
    return sum(min(nbytes, storage.nbytes()) for storage, nbytes in sizes.items())


def _traffic(commands):
    return Traffic(len(commands), sum(_bytes_in(c.reads) + _bytes_in(c.writes) for c in commands))


def _passes(dag):
    """The nodes of one pass of each loop, however deep."""
    for node in dag:
        if node.nested:
            yield from (body := node.nested.replayed_pass())
            yield from _passes(body)


def _commands(nodes):
    """By key. A loop stands for the test that enters it."""
    pairs = [(n.nested.entry,) * 2 if n.nested else (n.key, n.command) for n in nodes]
    return {key: command for key, command in pairs if command and not command.is_output}


def _launches(snapshot):
    """The commands that run once, those in loops, and the source of each program among them."""
    dag = PlanLayout(snapshot, H100, optimize=True).dag
    once, each_pass, starts = (
        _commands(dag),
        _commands(_passes(dag)),
        find_chains(dag, H100).starts,
    )
    programs = {}
    for key, command in (once | each_pass).items():
        if launch := command.as_launch(condition=0):  # any handle gives a test the same code
            programs[launch.program] = starts.get(key, programs.get(launch.program, "plain"))
        else:
            programs |= dict.fromkeys(command.helpers(H100), "plain")
    sources = {each: each.source(H100, start) for each, start in programs.items()}
    return once.values(), each_pass.values(), {each: s for each, s in sources.items() if s}


def count_plans(snapshots):
    """The `PlanCounts` of each, with any sizes that vary at their maxima."""
    plans = list(map(_launches, snapshots))
    distinct = {source for *_, sources in plans for source in sources.values()}
    with ThreadPoolExecutor(CORES) as pool:
        counts = dict(zip(distinct, pool.map(count_kernel, distinct), strict=True))
    return [
        PlanCounts(_traffic(once), _traffic(each_pass), {p: counts[s] for p, s in sources.items()})
        for once, each_pass, sources in plans
    ]


def _lines(work, counts, each_kernel):
    once, each_pass, kernels = counts
    registers, spilled, instructions = zip(KernelCounts(0, 0, 0), *kernels.values(), strict=True)
    traffic = [once.launches, each_pass.launches or None, once.nbytes, each_pass.nbytes or None]
    yield work, *traffic, max(registers), sum(spilled), sum(instructions)
    for program, kernel in kernels.items() if each_kernel else ():
        yield f"- {program.entry}", *[None] * len(traffic), *kernel


async def main(options):
    graphs, lines = {}, []
    for name in options.only:
        graphs |= graphs_of(await dry_run(name, cases.find()[name]))
    for work, counts in zip(graphs, count_plans(graphs.values()), strict=True):
        lines += _lines(work, counts, options.kernels)
    headers = ["Work", "Launches", "and a pass", "Bytes moved", "and a pass"]
    headers += ["Most registers", "Bytes spilled", "Instructions"]
    print(tabulate(lines, headers, "github", intfmt=","))


if __name__ == "__main__":
    names = [name for name in cases.find() if name not in NEED_A_DEVICE]
    parser = argparse.ArgumentParser("python -m benchmarks.counts", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names)
    )
    parser.add_argument("--kernels", action="store_true", help="also a line for each kernel")
    cli.run(main, parser)
