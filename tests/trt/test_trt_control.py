"""Loops and conditionals of added layers."""

import numpy as np
import pytest
from support import model, noise
from trt_support import Layers

import tactica
import tactica.trt as trt

Op, Output, Limit = trt.ElementWiseOperation, trt.LoopOutput, trt.TripLimit


def stacked(loop, tensor, kind, length, axis=0):
    layer = loop.add_loop_output(tensor, kind, axis)
    layer.set_input(1, length)
    return layer.get_output(0)


def summing(net, loop, start, term):
    total = loop.add_recurrence(start)
    total.set_input(1, net.add("elementwise", total.get_output(0), term, Op.SUM))
    return total


def last(loop, recurrence):
    return loop.add_loop_output(recurrence.get_output(0), Output.LAST_VALUE).get_output(0)


@pytest.mark.parametrize("trips", [3, 0])
def test_a_counted_loop_with_iterators_and_every_kind_of_output(trips):
    net, v = Layers(), noise(2, 4)
    x, loop, length = net.input(v), net.network.add_loop(), net.constant(4, np.int32)
    loop.add_trip_limit(net.input(np.int32(trips)), Limit.COUNT)
    total = summing(net, loop, net.constant(np.zeros(2, np.float32)), loop.add_iterator(x, 1).get_output(0))
    backward, sums = loop.add_iterator(x, 1, reverse=True).get_output(0), v[:, :trips].cumsum(1)
    assert backward.shape == (2,)

    def padded(columns):
        return np.pad(columns, [(0, 0), (0, 4 - trips)])

    net.expect(last(loop, total), v[:, :trips].sum(1))
    assert net.expect(stacked(loop, total.get_input(1), Output.CONCATENATE, length, 1), padded(sums)) == (2, 4)
    net.expect(stacked(loop, total.get_input(1), Output.REVERSE, length), padded(sums[:, ::-1]).T)
    net.expect(stacked(loop, backward, Output.CONCATENATE, length, 1), padded(v[:, :trips][:, ::-1]))
    net.check()


@pytest.mark.parametrize(("start", "end"), [(1, 16), (50, 50)])
def test_a_while_loop_tests_before_each_trip(start, end):
    net = Layers()
    loop = net.network.add_loop()
    value = loop.add_recurrence(net.input(np.float32(start)))
    loop.add_trip_limit(net.add("elementwise", value.get_output(0), net.constant(10.0), Op.LESS), Limit.WHILE)
    value.set_input(1, net.add("elementwise", value.get_output(0), net.constant(2.0), Op.PROD))
    net.expect(last(loop, value), np.float32(end))
    net.check()


def test_a_conditional_inside_a_loop_inside_a_loop():
    net, v = Layers(), noise(3, 4)
    outer, inner, choice = net.network.add_loop(), net.network.add_loop(), net.network.add_if_conditional()
    outer.add_trip_limit(three := net.constant(3), Limit.COUNT)
    inner.add_trip_limit(net.constant(4), Limit.COUNT)
    element, zero = inner.add_iterator(outer.add_iterator(net.input(v)).get_output(0)).get_output(0), net.constant(0.0)
    choice.set_condition(net.add("elementwise", element, zero, Op.GREATER))
    doubled = net.add("elementwise", choice.add_input(element).get_output(0), net.constant(2.0), Op.PROD)
    sides = net.add("unary", doubled, trt.UnaryOperation.SQRT), doubled
    total = summing(net, inner, zero, choice.add_output(*sides).get_output(0))
    wanted = np.where(v > 0, np.sqrt(abs(2 * v)), 2 * v).sum(1)
    net.expect(stacked(outer, last(inner, total), Output.CONCATENATE, three), wanted)
    net.check()


@pytest.mark.parametrize("taken", [True, False])
def test_branches_may_differ_in_shape(taken):
    net, v = Layers(), noise(2, 3)
    choice = net.network.add_if_conditional()
    choice.set_condition(net.input(taken))
    x = choice.add_input(net.input(v)).get_output(0)
    y = choice.add_output(net.add("concatenation", [x, x]), x).get_output(0)
    assert net.expect(y, np.concatenate([v, v]) if taken else v) == (-1, 3)
    net.check()


def test_a_loop_and_an_assertion_join_a_parsed_model_of_an_old_opset():
    net, v = Layers(model("(float[N,3] x) => (float[N,3] y) { y = Neg(x) }", opset=9)), noise(2, 3)
    net.inputs["x"], y, loop = v, net.network.get_output(0), net.network.add_loop()
    loop.add_trip_limit(net.constant(3), Limit.COUNT)
    net.network.add_assertion(net.add("elementwise", net.add("shape", y), net.constant([1]), Op.GREATER), "rows")
    net.expect(y, -v)
    net.expect(last(loop, summing(net, loop, y, y)), -4 * v)
    net.check()
    net.inputs["x"] = v[:1]
    with pytest.raises(tactica.ShapeError, match="assertion to hold: 'rows'"):
        net.check()


@pytest.mark.parametrize("cause", ["no trip limit", "no next value", "belongs inside"])
def test_a_loop_that_is_not_whole_is_refused(cause):
    net = Layers()
    loop, x = net.network.add_loop(), net.input(noise(2))
    value = loop.add_recurrence(x) if cause == "no next value" else summing(net, loop, x, x)
    if cause != "no trip limit":
        loop.add_trip_limit(net.constant(2), Limit.COUNT)
    net.network.mark_output(value.get_input(1) if cause == "belongs inside" else last(loop, value))
    assert net.plan() is None and net.log.said(cause)
