// Graphs.
#include <set>

#include "driver.h"

namespace {

struct EdgeData { u8 from_port, to_port, type, reserved[5]; };

struct Executable : Object {
  struct Step {
    Work work;
    vector<std::pair<size_t, bool>> after;  // Earlier steps, and whether the edge from each is programmatic.
  };
  vector<Step> steps;
  std::map<Node *, size_t> places;
};

void connect(Graph *graph, Node *from, Node *to, bool is_programmatic) {
  if (live(from).graph != &live(graph) || live(to).graph != graph) fail(INVALID_VALUE, "the node is of another graph");
  if (is_programmatic && (!from->work.function || !to->work.function)) fail(INVALID_VALUE, "a programmatic edge joins kernels");
  for (const Node::Edge &edge : to->edges)
    if (edge.from == from) fail(INVALID_VALUE, "the edge exists already");
  to->edges.push_back({from, is_programmatic});
}

// Of the nodes that are ready, the one added last goes first, so that a missing edge gives a wrong result.
Executable *instantiate(Graph &graph) {
  current_context();
  std::map<Node *, vector<Node *>> followers;
  std::map<Node *, size_t> awaited;
  std::map<u64, Node *> ready;
  for (Node *node : graph.nodes) {
    if (!(awaited[node] = node->edges.size())) ready[node->id] = node;
    for (const Node::Edge &edge : node->edges) followers[edge.from].push_back(node);
  }
  Executable *made = new Executable;
  while (!ready.empty()) {
    Node *node = ready.extract(--ready.end()).mapped();
    made->places[node] = made->steps.size();
    Executable::Step &step = made->steps.emplace_back();
    step.work = node->work, step.work.launch.overlaps = true;  // The edges say what it may overlap.
    if (step.work.function) check_launch(step.work);
    for (const Node::Edge &edge : node->edges) step.after.push_back({made->places[edge.from], edge.is_programmatic});
    for (Node *follower : followers[node])
      if (!--awaited[follower]) ready[follower->id] = follower;
  }
  if (made->steps.size() < graph.nodes.size()) fail(INVALID_VALUE, "the graph has a cycle");
  return made;
}

void run(const vector<Executable::Step> &steps, Context &context) {
  vector<Unfinished> unfinished(steps.size());
  for (size_t at = 0; at < steps.size(); ++at) {
    for (const auto &[earlier, is_programmatic] : steps[at].after)
      if (is_programmatic) unfinished[at].insert(unfinished[at].end(), unfinished[earlier].begin(), unfinished[earlier].end());
    perform(steps[at].work, context, unfinished[at]);
  }
}

// A node keeps its attributes when it is given other parameters.
void update(Work &work, const KernelCall &call) {
  if (!work.function) fail(INVALID_VALUE, "the node is no kernel");
  Work changed = work_of(call);
  changed.is_cooperative = work.is_cooperative, changed.launch.overlaps = work.launch.overlaps;
  if (!changed.launch.kernel->cluster[0]) std::copy_n(work.launch.cluster, 3, changed.launch.cluster);
  check_launch(changed);
  work = std::move(changed);
}

}  // namespace

Node *Graph::add(Work work, const vector<Node *> &after, bool is_programmatic) {
  Node *node = new Node;
  node->graph = this, node->work = std::move(work);
  for (Node *from : after) connect(this, from, node, is_programmatic && live(from).work.function);
  return nodes.emplace_back(node);
}

API(cuGraphCreate, (Graph **graph, unsigned), { *graph = new Graph; })
API(cuGraphDestroy, (Graph *graph), {
  for (Node *node : live(graph).nodes) node->is_destroyed = true, node->work = {};
  graph->is_destroyed = true;
})
API(cuGraphGetNodes, (Graph *graph, Node **nodes, size_t *count), {
  *count = nodes ? std::min(*count, live(graph).nodes.size()) : live(graph).nodes.size();
  if (nodes) std::copy_n(graph->nodes.begin(), *count, nodes);
})
API(cuGraphAddEmptyNode, (Node **node, Graph *graph, Node **after, size_t count), { *node = live(graph).add({}, {after, after + count}); })
API(cuGraphAddKernelNode_v2, (Node **node, Graph *graph, Node **after, size_t count, const KernelCall *call), {
  *node = live(graph).add(work_of(*call), {after, after + count});
})
API(cuGraphKernelNodeSetAttribute, (Node *node, int attribute, const u32 *value), { set_attribute(live(node).work, attribute, value); })
API(cuGraphKernelNodeSetParams_v2, (Node *node, const KernelCall *call), { update(live(node).work, *call); })
API(cuGraphAddDependencies, (Graph *graph, Node **from, Node **to, size_t count), {
  for (size_t at = 0; at < count; ++at) connect(graph, from[at], to[at], false);
})
API(cuGraphAddDependencies_v2, (Graph *graph, Node **from, Node **to, const EdgeData *edges, size_t count), {
  for (size_t at = 0; at < count; ++at) connect(graph, from[at], to[at], edges && edges[at].type == 1);
})

API(cuGraphInstantiate_v2, (Executable **made, Graph *graph, Node **, char *, size_t), { *made = instantiate(live(graph)); })
API(cuGraphInstantiateWithFlags, (Executable **made, Graph *graph, u64), { *made = instantiate(live(graph)); })
API(cuGraphExecDestroy, (Executable *executable), { live(executable).is_destroyed = true, executable->steps = {}, executable->places = {}; })
API(cuGraphExecKernelNodeSetParams_v2, (Executable *executable, Node *node, const KernelCall *call), {
  if (!live(executable).places.count(&live(node))) fail(INVALID_VALUE, "the node is of another graph");
  update(executable->steps[executable->places[node]].work, *call);
})
API(cuGraphUpload, (Executable *executable, Stream *stream), { live(executable), stream_of(stream); })
API(cuGraphLaunch, (Executable *executable, Stream *stream), {
  Context &context = *stream_of(stream).context;
  if (stream_of(stream).capture) fail(CAPTURE_UNSUPPORTED, "a graph cannot be launched into a capture");
  enqueue(stream, {{}, nullptr, [&] { run(live(executable).steps, context); }});
})
