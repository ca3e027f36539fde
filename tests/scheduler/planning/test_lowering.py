"""Schedules, checked against networkx. None of this needs a device."""

import random

import networkx as nx
import pytest

from scheduler.ir.dag import Ancestry, Node
from scheduler.planning.lowering import lower
from scheduler.planning.segments import Segment, cut


def random_dag(rng, count, reach=None):
    reach = reach or rng.choice([3, 20, count])
    return [
        Node(i, object(), tuple({rng.randrange(max(0, i - reach), i) for _ in range(edges)}))
        for i in range(count)
        for edges in [rng.randint(0, 3) if i else 0]
    ]


def edges_of(dag):
    graph = nx.DiGraph((e, index) for index, node in enumerate(dag) for e in node.after)
    graph.add_nodes_from(range(len(dag)))
    return graph


@pytest.mark.parametrize("streams", [1, 2, 3, 8, 16, 64])
def test_stream_order_and_waits_imply_every_edge_and_no_wait_is_implied(streams):
    rng = random.Random(streams)
    for _ in range(12):
        dag = random_dag(rng, rng.randint(1, 140))
        schedule = lower(dag, streams, lambda node: rng.choice([0, 1e-6, 1e-5, 1e-3]))
        order, tails, recorded = nx.DiGraph(), {}, set()
        for step in schedule.steps:
            assert set(step.waits) <= recorded
            order.add_node(step.node)
            order.add_edges_from((key, step.node) for key in step.waits)
            if step.stream in tails:
                order.add_edge(tails[step.stream], step.node)
            tails[step.stream] = step.node
            recorded |= {step.node} if step.record else set()
        assert sorted(order) == list(range(len(dag)))
        assert len(tails) == schedule.streams <= streams
        implied, needed = nx.transitive_closure_dag(order), nx.transitive_reduction(order)
        assert all(implied.has_edge(*edge) for edge in edges_of(dag).edges)
        waits = [(key, step.node) for step in schedule.steps for key in step.waits]
        assert all(needed.has_edge(*wait) for wait in waits)
        assert recorded == {key for key, _ in waits}


def test_branches_get_a_stream_each_and_are_issued_level_by_level():
    dag = [Node("fork", 1, ())]
    for branch in range(4):
        dag += [Node((branch, 0), 1, (0,)), Node((branch, 1), 1, (len(dag),))]
    dag.append(Node("join", 1, (2, 4, 6, 8)))
    steps = lower(dag, 8, lambda node: 1).steps[1:-1]
    assert [step.node[1] for step in steps] == [0] * 4 + [1] * 4
    assert len({(step.node[0], step.stream) for step in steps}) == 4
    assert len({step.stream for step in steps}) == 4


def test_costs_keep_long_tasks_apart():
    costs = [1, 1, 1, 1, 4]
    steps = lower([Node(i, 1, ()) for i in range(5)], 2, lambda node: costs[node.key]).steps
    assert [sum(costs[s.node] for s in steps if s.stream == n) for n in range(2)] == [4, 4]


@pytest.mark.parametrize("reach", [40, 3000])
def test_ancestry_agrees_with_networkx_near_and_far(reach):
    rng = random.Random(reach)
    dag = random_dag(rng, 3000, reach)
    ancestry, graph = Ancestry(dag), edges_of(dag)
    for earlier in rng.sample(range(2000), 12):
        descendants = nx.descendants(graph, earlier)
        for later in rng.sample(range(3000), 150):
            assert ancestry.precedes(earlier, later) == (later in descendants)
            assert ancestry.surely_precedes(earlier, later) <= (later in descendants)


@pytest.mark.parametrize("share", [0.05, 0.4])
def test_segments_keep_every_edge_and_add_none_to_a_few_host_steps(share):
    rng = random.Random(2)
    for _ in range(25):
        dag = random_dag(rng, 90)
        hosts = {node.key for node in dag if rng.random() < share}
        parts = cut(dag, lambda node, hosts=hosts: node.key in hosts)
        home = {
            member.key: index
            for index, part in enumerate(parts)
            for member in (part.command.body if isinstance(part.command, Segment) else [part])
        }
        assert all(e < index for index, part in enumerate(parts) for e in part.after)
        before, after = map(nx.transitive_closure_dag, (edges_of(dag), edges_of(parts)))
        assert all(home[a] == home[b] or after.has_edge(home[a], home[b]) for a, b in before.edges)
        for host in hosts if len(hosts) < 16 else ():
            for key in home:
                assert after.has_edge(home[host], home[key]) == before.has_edge(host, key)
                assert after.has_edge(home[key], home[host]) == before.has_edge(key, host)
