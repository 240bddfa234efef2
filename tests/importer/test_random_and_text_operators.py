import io

import numpy as np
import pytest
from PIL import Image
from support import check, model

import tactica

DRAWS = [
    "y = RandomNormalLike<seed=1.0>(x)",
    "y = RandomUniform<seed=1.0, shape=[1,64]>()",
    "y = Bernoulli<seed=1.0>(x)",
    "m = Multinomial<seed=1.0, sample_size=64>(x)  y = Cast<to=1>(m)",
    "y = Dropout<seed=1>(x, half, training)",
]
CONSTANTS = {"half": np.float32(0.5), "training": True, "trips": 3}
X = {"x": np.full((1, 64), 0.5, "f")}


def distinct(draws):
    return len({draw.tobytes() for draw in draws})


@pytest.mark.parametrize("nodes", DRAWS)
def test_a_seed_starts_a_sequence_that_each_load_repeats(device, nodes):
    built = tactica.build(
        model(f"(float[1,64] x) => (float[1,64] y) {{ {nodes} }}", CONSTANTS), device=device, effort=0
    )
    first = [built.run(X)["y"] for _ in range(4)]
    loaded = tactica.load(built.to_bytes(), device)
    assert distinct(first) == 4
    np.testing.assert_array_equal([loaded.run(X)["y"] for _ in range(4)], first)


@pytest.mark.parametrize("nodes", [DRAWS[0], DRAWS[-1]])
def test_each_trip_of_a_loop_draws_anew(device, nodes):
    body = f"b (int64 i, bool c) => (bool d, float[1,64] y) {{ d = Identity(c)  {nodes} }}"
    made = model(f'(float[1,64] x) => (float[3,1,64] z) {{ z = Loop(trips, "") <body = {body}> }}', CONSTANTS)
    engine = tactica.build(made, device=device, effort=0)
    assert distinct([*engine.run(X)["z"], *engine.run(X)["z"]]) == 6


def test_the_sequence_goes_on_from_one_profile_to_another(device):
    made = model("(float[N] x) => (float[8] y) { y = RandomNormal<seed=1.0, shape=[8]>() }")
    engine = tactica.build(made, [{"x": ((n,),) * 3} for n in (1, 2)], device, effort=0)
    assert distinct(engine.run({"x": np.ones(n, "f")})["y"] for n in (1, 2, 1)) == 3


def matcher(pattern):
    made = model('(string[N] x) => (bool[N] y) { y = RegexFullMatch<pattern="">(x) }', opset=20)
    made.graph.node[0].attribute[0].s = pattern.encode()
    return made


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", r"\p{Greek}+", r"\Qa]\E", r"abc\z", "(?i)É", r"a\sb", "(a+)+b"])
def test_patterns_are_those_of_re2_and_take_linear_time(pattern):
    texts = ["abc", "a]", "\u03bb\u03c9", "abc\n", "é", "a\vb", "a b", "aab", "a" * 5000]
    check(matcher(pattern), {"x": np.array(texts, object)})


def test_a_pattern_that_re2_lacks_is_refused():
    with pytest.raises(tactica.ModelError, match="not valid in RE2: invalid"):
        tactica.build(matcher(r"(a)\1"), device="cpu")


def test_case_changes_follow_the_locale():
    text = '(string[N] x) => (string[M] y) { y = StringNormalizer<case_change_action="LOWER", locale="tr_TR">(x) }'
    assert tactica.build(model(text), device="cpu").run({"x": np.array(["I\u0130"], object)})["y"][0] == "\u0131i"


def decoded(pixels, file_format, pixel_format):
    Image.fromarray(pixels).save(file := io.BytesIO(), file_format)
    made = model(f'(uint8[N] x) => (uint8[H,W,C] y) {{ y = ImageDecoder<pixel_format="{pixel_format}">(x) }}', opset=20)
    return tactica.build(made, device="cpu").run({"x": np.frombuffer(file.getvalue(), np.uint8)})["y"]


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM", "JPEG2000"])
@pytest.mark.parametrize(("pixel_format", "channels"), [("Grayscale", 1), ("BGR", 3)])
def test_a_16_bit_image_keeps_its_shades(file_format, pixel_format, channels):
    shades = np.arange(256, dtype=np.uint8).reshape(16, 16)
    image = decoded(shades * np.uint16(257), file_format, pixel_format)
    np.testing.assert_array_equal(image, np.dstack([shades] * channels), strict=True)


def test_an_image_with_no_fixed_white_is_refused():
    with pytest.raises(tactica.ModelError, match="32-bit samples"):
        decoded(np.ones((2, 2), "f"), "TIFF", "RGB")
