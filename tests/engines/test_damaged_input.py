"""Seeded fuzzing of the engine reader and the shape-spec parser: a `tactica.Error`, or a right result.

TACTICA_FUZZ_ROUNDS makes it longer.
"""

import contextlib
import json
import os
import random
import struct
import tracemalloc
import zlib

import pytest
import small
from support import assert_close, noise

import tactica
from tactica.api import options_of
from tactica.cli import shapes
from tactica.runtime import engine_file

ROUNDS = int(os.environ.get("TACTICA_FUZZ_ROUNDS", 800))
HEADER = struct.Struct("<8sIIQ")


@pytest.fixture(scope="module")
def stored():
    return small.build().to_bytes()


@pytest.fixture
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[:20], "cut short at 20 bytes"),
        (lambda data: data[:200], "cut short at 200 bytes"),
        (lambda data: data[:-100], "cut short, at"),
        (lambda data: data + b"\n", "1 bytes after its end"),
        (lambda data: data.replace(b'"fp32"', b'"fp16"'), "its index does not match"),
        (lambda data: data.replace(small.BIAS.tobytes(), bytes(32)), "the weight 'b' does not match"),
        (lambda data: data.replace(b"Relu", b"Tanh"), "does not match its checksum"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format version 99.*Upgrade"),
        (lambda data: b"", "It is empty"),
        (lambda data: b"ftrt" + data, "TensorRT plan"),
        (lambda data: small.SMALL.SerializeToString(), "ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_engine_is_refused_by_name(damage, complaint, stored, tmp_path):
    (path := tmp_path / "mine.engine").write_bytes(damage(stored))
    with pytest.raises(tactica.EngineFileError, match=f"mine.engine' .*{complaint}"):
        tactica.load(path, "cpu")


@pytest.mark.parametrize("source", [None, 3, "no\0where", "."])
def test_what_is_no_file_is_refused(source, stored):
    with pytest.raises(tactica.EngineFileError):
        tactica.load(source, "cpu")
    with pytest.raises(tactica.EngineFileError):
        tactica.load(stored, "cpu").save(source)


def mutated(data, rng):
    at = rng.randrange(rng.choice([HEADER.size, 2000, len(data)]))
    length = rng.choice([1, 1, 2, 8, 64, 4096])
    return rng.choice([
        data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
        data[:at] + rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length)]) + data[at + length :],
        data[:at] + rng.randbytes(length) + data[at:],
        data[:at] + data[at + length :],
        data[:at],
    ])  # fmt: skip


def test_no_change_to_an_engine_goes_unnoticed(stored, bounded_memory):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        if (data := mutated(stored, rng)) != stored:
            with pytest.raises(tactica.EngineFileError):
                tactica.load(data, "cpu")


def resealed(stored, index):
    """With a checksum that vouches for the index, as a faulty writer would leave it."""
    magic, version, _, length = HEADER.unpack_from(stored)
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    return HEADER.pack(magic, version, zlib.crc32(text), len(text)) + text + stored[HEADER.size + length :]


def index_of(stored):
    return json.loads(stored[HEADER.size : HEADER.size + HEADER.unpack_from(stored)[3]])


def places(item):
    """Each container outside the plans, with each of its keys. A plan is code, and is trusted once it is sealed."""
    for key, value in item.items() if isinstance(item, dict) else enumerate(item):
        yield item, key
        if isinstance(value, (dict, list)) and key != "plans":
            yield from places(value)


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    64,
    2**31,
    2**70,
    1.5,
    float("nan"),
    "",
    "object",
    "x",
    [],
    [[]],
    [-1],
    {},
    {"a": 1},
]


def test_a_sealed_index_of_any_form_is_read_or_refused(stored, bounded_memory):
    rng, text, read = random.Random(1), json.dumps(index_of(stored) | {"targets": []}), 0
    entry = json.dumps(index_of(stored)["targets"][0] | {"plans": None})
    for _ in range(ROUNDS):
        index = json.loads(text) | {"targets": [json.loads(entry)]}
        holder, key = rng.choice(list(places(index)))
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = rng.choice(ODD_VALUES)
        with contextlib.suppress(tactica.EngineFileError):
            contents = engine_file.read(resealed(stored, index))
            for profile in options_of(contents).profiles:
                assert all(len(three) == 3 for three in profile.shapes.values())
            assert [array.tobytes() for array in contents.weights.values()] == [
                small.WEIGHTS.tobytes(),
                small.BIAS.tobytes(),
            ]
            read += 1
    assert 0 < read < ROUNDS


def test_an_index_nested_without_end_is_refused(stored):
    with pytest.raises(tactica.EngineFileError, match="index cannot be read"):
        tactica.load(resealed(stored, b"[" * 200_000), "cpu")


@pytest.mark.parametrize("plans", [None, {}, {"table": [], "root": [1, [2]]}, {"table": [["Plan"]], "root": {"at": 0}}])
def test_a_plan_that_makes_no_sense_gives_way_to_the_recipe(plans, stored):
    index = index_of(stored)
    index["targets"][0]["plans"] = plans
    assert_close(tactica.load(resealed(stored, index), "cpu").run({"x": noise(2, 16)}), small.expected(noise(2, 16)))


def test_a_graph_that_makes_no_sense_is_an_error():
    contents = engine_file.Contents(b"\xff" * 9, {}, {"profiles": [{"shapes": {}, "values": {}}]})
    with pytest.raises(tactica.Error):
        tactica.load(b"".join(engine_file.pieces(contents)), "cpu")


PIECES = [
    *"x:,'\" -+.019X\u00d7\u2018\u2019\0\n\u0663\u00b2\ud800",
    "scalar",
    "images",
    "1x3",
    "9" * 5000,
    "M",
    "GiB",
    "e9",
]


def test_any_text_is_parsed_or_refused(bounded_memory):
    rng, parsed = random.Random(2), 0
    for _ in range(4 * ROUNDS):
        texts = [rng.choice(["", "a:1", "a:"]) + "".join(rng.choices(PIECES, k=rng.randrange(6))) for _ in range(3)]
        with contextlib.suppress(tactica.Error):
            found = shapes.parse_shapes(texts[:1])
            assert found
            assert all(name and all(type(n) is int and n >= 0 for n in dims) for name, dims in found.items())
            parsed += 1
        with contextlib.suppress(tactica.Error):
            assert all(len(three) == 3 for one in shapes.parse_profiles(*texts) for three in one.values())
        with contextlib.suppress(tactica.Error):
            assert shapes.parse_size(texts[0], "--workspace") >= 0
    assert parsed > ROUNDS // 10


def test_any_shapes_that_are_written_out_are_read_back():
    rng = random.Random(3)
    for _ in range(ROUNDS):
        names = ("".join(rng.choices("ax1:/._, \u00e9", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 4)))
        wanted = {name: tuple(rng.choices([0, 1, 640, 2**40], k=rng.randrange(5))) for name in names}
        items = (
            (f"'{name}'" if " " in name or "," in name else name) + ":" + ("x".join(map(str, dims)) or "scalar")
            for name, dims in wanted.items()
        )
        assert shapes.parse_shapes([rng.choice([",", ", "]).join(items)]) == wanted
