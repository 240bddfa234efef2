"""What a run is told of tensors on a GPU, here with interfaces that point at no memory."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import model

import tactica
from tactica.ir import dtypes
from tactica.ir.interface import TensorSpec
from tactica.runtime import dlpack
from tactica.runtime.device import Array, Queue
from tactica.runtime.interop import Interop

PORT = TensorSpec("x", dtypes.from_numpy(np.float32), (2, 3))
CARD = SimpleNamespace(ordinal=0, name="cuda:0", shares_host_memory=False)


def tensor(**changes):
    interface = {"version": 3, "shape": (2, 3), "typestr": "<f4", "data": (4096, False)}
    return SimpleNamespace(__cuda_array_interface__=interface | changes)


def told(stream, *tensors):
    queue = mock.create_autospec(Queue, instance=True)
    interop = Interop(CARD, queue)
    interop.begin(stream, tensors)
    borrowed = [interop.borrow(one, PORT, "input") for one in tensors]
    assert [(array.address, strides) for array, strides in borrowed] == [(4096, None)] * len(tensors)
    interop.wait()
    interop.end()
    return queue.mock_calls


@pytest.mark.parametrize(("stream", "producer"), [(None, 1), (0, 1), (70, 70)])
def test_a_tensor_of_the_runs_own_stream_costs_nothing(stream, producer):
    assert told(stream, tensor(stream=producer)) == []


@pytest.mark.parametrize(("stream", "following"), [(None, {70}), (80, ())])
def test_another_stream_is_waited_for_once_and_its_tensors_are_held(stream, following):
    given = [tensor(stream=70), tensor(stream=70)]
    assert told(stream, *given) == [mock.call.wait_for(70), mock.call.keep_until_done(given, following)]


def test_a_tensor_that_names_no_stream_is_held():
    given = tensor()
    assert told(None, given) == [mock.call.keep_until_done([given], set())]


def test_strides_count_in_whole_elements():
    assert told(None, tensor(stream=1, strides=(12, 4))) == []
    assert Interop(CARD, None).borrow(tensor(strides=(4, 8)), PORT, "input")[1] == (1, 2)
    with pytest.raises(tactica.ShapeError, match=r"input 'x' .* not whole elements"):
        told(None, tensor(strides=(15, 5)))


def test_a_type_of_the_other_byte_order_is_refused():
    with pytest.raises(tactica.ShapeError, match="must be float32, but is >f4"):
        told(None, tensor(typestr=">f4"))


def test_a_sharded_tensor_is_refused_rather_than_gathered_through_the_host(device):
    class Sharded:
        def __array__(self, dtype=None, copy=None):
            return np.ones(4, np.float32)

        def __dlpack__(self, **_):
            raise BufferError("it is on 2 devices")

        __dlpack_device__ = __dlpack__

    engine = tactica.build(model("(float[4] x) => (float[4] y) { y = Relu(x) }"), device=device, effort=0)
    with pytest.raises(tactica.ShapeError, match=r"input 'x' is no plain tensor .* on 2 devices"):
        engine.run({"x": Sharded()})


def test_a_negated_view_is_refused(device):
    torch = pytest.importorskip("torch")
    engine = tactica.build(model("(float[4] x) => (float[4] y) { y = Relu(x) }"), device=device, effort=0)
    with pytest.raises(tactica.ShapeError, match="resolve_neg"):
        engine.run({"x": torch.ones(4, dtype=torch.complex64, device=device).conj().imag})


@pytest.mark.parametrize("name", ["int4", "uint4", "float4_e2m1fn"])
def test_a_type_under_a_byte_is_not_passed_off_as_another(name):
    dtype = dtypes.named(name)
    with pytest.raises(BufferError, match=f"DLPack packs {name}"):
        dlpack.DeviceArray(Array(4096, (2, 3), dtype, None), CARD, 0).__dlpack__()


def test_a_packed_tensor_is_not_read_as_one_element_to_a_byte():
    capsule = dlpack.DeviceArray(Array(4096, (2, 3), dtypes.I8, None), CARD, 0).__dlpack__()
    dlpack._Tensor.from_address(dlpack._pointer_in(capsule, b"dltensor")).bits = 4
    packed = type("Packed", (), {"__dlpack__": lambda self, stream: capsule})()
    with pytest.raises(tactica.ShapeError, match="must be int4, but is packed int4"):
        Interop(CARD, None).borrow(packed, TensorSpec("x", dtypes.named("int4"), (2, 3)), "input")
