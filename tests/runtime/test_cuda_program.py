"""When buffers get CUDA graphs of their own, with a stand-in for the graphs."""

import gc
import weakref
from types import SimpleNamespace

import pytest

program = pytest.importorskip("tactica.runtime.cuda.program")


class Counted(program.GraphProgram):
    """Its graphs note the addresses that they ran with."""

    def __init__(self, queue, kernels):
        super().__init__(queue, [], [], queue.with_extra_graphs)
        self.kernels, self.updates, self.graphs, self.ran = [object() for _ in range(kernels)], 0, 0, None
        self.settle()

    def _record(self):
        self.graphs += 1
        nodes = dict.fromkeys(self.kernels, self._addresses)

        def update(kernel):
            self.updates += 1
            nodes[kernel] = self._addresses
            return (0,)

        def run():
            self.ran = set(nodes.values())

        return [run], {kernel: lambda kernel=kernel: update(kernel) for kernel in self.kernels}

    def visit(self, *addresses):
        for address in addresses:
            self.moved(self.kernels, [address])
            self.run()
            assert self.ran == {(address,)}
        return self


@pytest.fixture
def queue():
    return SimpleNamespace(capturing=False, with_extra_graphs=weakref.WeakSet())


@pytest.mark.parametrize(("kernels", "rounds_with_updates"), [(1, 7), (3, 7), (4, 1)])
def test_buffers_that_keep_coming_back_stop_costing_updates(queue, kernels, rounds_with_updates):
    counted = Counted(queue, kernels).visit(*[1, 2, 3] * 20)
    assert (counted.updates, counted.graphs) == (3 * kernels * rounds_with_updates, 4)
    assert counted.visit(4, 1, 5, 2).graphs == 4


@pytest.mark.parametrize(("sets", "graphs"), [(12, 9), (100, 1)])
def test_many_sets_of_buffers_get_few_graphs(queue, sets, graphs):
    assert Counted(queue, 2).visit(*list(range(sets)) * 20).graphs == graphs


def test_few_of_a_contexts_shapes_keep_graphs_at_one_time(queue):
    shapes = [Counted(queue, 4).visit(1, 2, 1, 2) for _ in range(40)]
    assert [one.graphs for one in shapes] == [3] * 32 + [1] * 8
    del shapes[0]
    gc.collect()
    assert shapes[-1].visit(1, 2).graphs == 3
