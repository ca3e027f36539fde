// A driver's calls that build and update graphs, with the rules that each one checks.
#pragma once

#include "driver.hpp"

namespace sim {

struct Executable : Object {
  shared_ptr<Graph> graph;
  std::unordered_map<Handle, Node*> nodes;
  vector<shared_ptr<Condition>> conditions;
  Op last;
};

// HIP numbers nodes without a lock, and loses one of two that share a number. A capture in global
// mode is another library's, which the back end can do nothing about.
inline int instantiating = 0;
inline void check_sole_builder() {
  bool others = instantiating;
  for (auto& capture : captures)
    others |= capture->graph->gpu->vendor == HIP && capture->mode != GLOBAL && !is_mine(*capture);
  if (context().vendor == HIP && others) violate("two threads make graph nodes at once");
}

inline Handle add_node(Graph& graph, const Handle* after, size_t count, Work work) {
  check_sole_builder();
  require(!graph.is_body || work.kind != RECORD, NOT_SUPPORTED);
  vector<size_t> ranks;
  for (size_t n = 0; n < count; ++n) {
    auto earlier = own<Node>(after[n]);
    require(earlier->graph == graph.handle);
    ranks.push_back(earlier->rank);
  }
  std::sort(ranks.begin(), ranks.end());
  require(std::adjacent_find(ranks.begin(), ranks.end()) == ranks.end());
  auto node = create<Node>();
  node->work = std::make_shared<Work>(std::move(work));
  node->graph = graph.handle;
  node->rank = graph.nodes.size();
  node->after = std::move(ranks);
  graph.nodes.push_back(node);
  return node->handle;
}

inline Handle add_node(Handle graph, const Handle* after, size_t count, Work work) {
  current();
  return add_node(*own<Graph>(graph), after, count, std::move(work));
}

inline Work record_work(Handle event) {
  Work work{RECORD};
  work.event = own<Event>(event)->handle;
  return work;
}

// A copy that later changes to the original leave alone. `executable` learns what is in it.
inline shared_ptr<Graph> snapshot(const Graph& graph, Executable* executable) {
  auto copy = std::make_shared<Graph>(graph);
  for (auto& node : copy->nodes) {
    node = std::make_shared<Node>(*node);
    if (executable) executable->nodes[node->handle] = node.get();
    if (!node->work->body) continue;
    auto work = std::make_shared<Work>(*node->work);
    work->body = snapshot(*work->body, work->kind == LOOP ? executable : nullptr);
    node->work = work;
  }
  if (executable)
    for (auto& condition : graph.conditions) executable->conditions.push_back(condition);
  return copy;
}

inline Work child_work(Handle graph) {
  Work work{CHILD};
  work.body = snapshot(*own<Graph>(graph), nullptr);
  for (auto& node : work.body->nodes) {
    Kind kind = node->work->kind;
    require(kind != ALLOCATE && kind != LOOP && kind != RECORD, NOT_SUPPORTED);
  }
  return work;
}

inline void forget(const Graph& graph) {
  for (auto& node : graph.nodes) {
    if (node->work->kind == LOOP) forget(*node->work->body);
    objects.erase(node->handle);
  }
  for (auto& condition : graph.conditions) objects.erase(condition->handle);
  objects.erase(graph.handle);
}

inline void destroy_graph(Handle handle) {
  auto graph = own<Graph>(handle);
  if (graph->is_body) violate("a loop's body belongs to its node");
  require(!graph->is_body);
  forget(*graph);
}

inline void list_nodes(Handle handle, Handle* nodes, size_t* count) {
  auto graph = own<Graph>(handle);
  *count = nodes ? std::min(*count, graph->nodes.size()) : graph->nodes.size();
  for (size_t n = 0; nodes && n < *count; ++n) nodes[n] = graph->nodes[n]->handle;
}

inline shared_ptr<const Work> node_work(Handle node, Kind kind) {
  auto work = own<Node>(node)->work;
  require(work->kind == kind);
  return work;
}

inline void list_edges(Handle handle, Handle* from, Handle* to, size_t* count) {
  auto graph = own<Graph>(handle);
  size_t found = 0;
  for (auto& node : graph->nodes)
    for (size_t earlier : node->after) {
      if (from && found < *count) from[found] = graph->nodes[earlier]->handle, to[found] = node->handle;
      ++found;
    }
  *count = from ? std::min(*count, found) : found;
}

inline void set_edge(Handle graph, Handle from, Handle to, bool present) {
  auto earlier = own<Node>(from), later = own<Node>(to);
  auto found = std::find(later->after.begin(), later->after.end(), earlier->rank);
  require(earlier->graph == graph && later->graph == graph);
  require(present == (found == later->after.end()));
  if (present) later->after.push_back(earlier->rank);
  else later->after.erase(found);
}

inline bool is_linear(const Graph& graph) {
  int roots = 0;
  vector<int> successors(graph.nodes.size());
  for (auto& node : graph.nodes) {
    if (node->after.size() > 1 || (node->work->body && !is_linear(*node->work->body))) return false;
    if (node->after.empty() ? roots++ : successors[node->after[0]]++) return false;
  }
  return true;
}

inline Handle instantiate(Handle handle) {
  unsafe_in_capture();
  auto graph = own<Graph>(handle);
  require(!graph->is_body);
  if (current().vendor == HIP) {
    if (!is_linear(*graph)) violate("HIP may lose the edges of a graph that has branches");
    check_sole_builder();
    ++instantiating;
    pause_unlocked(50 * MICROSECOND);
    --instantiating;
  }
  auto executable = create<Executable>();
  executable->graph = snapshot(*graph, executable.get());
  for (auto& condition : executable->conditions)
    if (!condition->used) violate("a condition belongs to no node");
  return executable->handle;
}

inline void update_kernel(Handle handle, Handle node, Work work) {
  auto executable = own<Executable>(handle);
  auto found = executable->nodes.find(own<Node>(node)->handle);
  require(found != executable->nodes.end() && found->second->work->kind == KERNEL);
  if (executable->gpu->vendor == HIP && executable->last && !executable->last->done)
    violate("a graph was updated in flight, which on HIP changes that launch too");
  found->second->work = std::make_shared<Work>(std::move(work));
}

}  // namespace sim
