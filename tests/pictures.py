"""Graphs for the tests of traces and drawings."""

from xml.etree import ElementTree

import networkx as nx
import pytest
from support import add, bump, shift

from runtime import fill, kernel
from scheduler import Graph

on_host = pytest.mark.parametrize("policy", ["thread"])

AWKWARD = {
    'say "hi"': 'say "hi"',
    "back\\slash \\N \\": "back\\slash \\N \\",
    "<b>&amp;</b>": "<b>&amp;</b>",
    "$x$ $\\bad{$": "$x$ $\\bad{$",
    "a:b;{c}|%s": "a:b;{c}|%s",
    "two\nlines\0": "two\\nlines\\x00",
    "größe 日本 🌊": "größe 日本 🌊",
    "node": "node",
    ("pair", 1): "('pair', 1)",
    77: "77",
    "77": "77",
}
"""Keys, and how each must read."""


@kernel
def below(i, x, limit, flag):
    flag[()] = x[0] < limit


def diamond():
    g = Graph()
    x, (a, b, out) = g.input("x", 8, "int64"), (g.zeros(8, "int64") for _ in range(3))
    g.add(shift.command(8, x, 1, a), name="left")
    g.add(shift.command(8, x, 2, b), name="right")
    g.add(add.command(8, a, b, out), name="join")
    g.output("out", out)
    return g


def looping():
    g = Graph()
    x, y, more = g.input("x", 8, "int64"), g.zeros(8, "int64"), g.zeros((), "bool", name="more")
    g.add(shift.command(8, x, 1, y), name="start")
    g.add(below.command(1, y, 5, more), name="check")
    with g.loop(more, name="climb") as loop:
        g.add(bump.command(8, y), name="step")
        g.add(below.command(1, y, 5, more), name="recheck")
    g.output("passes", loop.iterations)
    return g


def awkward():
    g, dag = Graph(), nx.DiGraph()
    for key in AWKWARD:
        dag.add_node(key, command=fill(g.zeros(8, "int64"), 1))
    g.add_networkx(dag)
    return g


def texts(svg):
    return [each.text for each in ElementTree.fromstring(svg).iterfind(".//{*}text")]
