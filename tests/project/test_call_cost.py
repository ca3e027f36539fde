"""Bytecode counts have no noise, so a test can hold the length of a call's path."""

import sys

import pytest
import simulator
from conftest import SIMULATED
from support import ROOT

sys.path.insert(0, str(ROOT))

from benchmarks.cases.calls import BUDGETS, measure_all


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="each Python has its own bytecodes")
@pytest.mark.skipif("cuda" not in SIMULATED, reason="needs a simulated device that takes no time")
async def test_every_way_to_call_keeps_to_its_budget():
    figures = await measure_all("cuda", 0, simulator.instant)
    assert figures.keys() == BUDGETS.keys()
    assert {
        name: count for name, (count, _) in figures.items() if not 0 < count <= BUDGETS[name]
    } == {}
