import pytest

from qdsl import QdslError, lang
from qdsl.model.numbers import BF16
from qdsl.transforms import rotations

SPECS = """
array signs = [1, -1, -1, 1]
array factors = [1, 2, 4, 8]
stage flip { yield x * signs[pos(4)] }
stage negate { yield -x }
stage reverse { yield pick(x, 7 - pos(8), 1x8) }
stage shift { yield pick(x, mod(pos(8) + 1, 8), 1x8) }
stage permute { input order per column yield pick(x, order, row) }
stage reflect { let total per 1x8 = sum(x) yield x - total / 4 }
stage unscaled { yield hadamard(x, 16) }
stage quarter { yield x / 4 }
stage sixteenth { yield hadamard(x, 16) / 16 }
stage turn(n = 16) { yield hadamard(x, n) / sqrt(n) }
stage normed_turn { let r per row = sqrt(sum(x * x) / cols) yield clamp(hadamard(x / r, 16) / 4, -2, 2) }
stage normed_flip { let r per row = amax(x) yield x * signs[pos(4)] / r }
stage gated_turn { split gate, up = x yield hadamard(gate / (1 + exp(-gate)) * up, 16) / 4 }
stage centre { let mean per row = sum(x) / cols yield x - mean }
stage weigh { yield x * factors[pos(4)] }
stage falling { yield -exp(-x) }
stage difference { split a, b = x yield a - b }
stage narrow { yield bf16(x) }
format turned_back {
  let y = hadamard(x * signs[pos(4)], 32)
  scale: f32 per 1x32 = amax(y) / 7
  data: i4 = y / scale
  decode = hadamard(data * scale, 32) / 32 * signs[pos(4)]
}
format turns_in_decode { data: e4m3 = x decode = hadamard(data, 16) / 4 }
format turns_unseen { s: f32 per row = amax(x) / 9 data: i8 = hadamard(x, 16) / s decode = data * s / 4 }
format binary(transform = identity) {
  scale: f16 per row = sum(abs(transform(x))) / cols
  data: u1 = where(transform(x) > 0, 1, 0)
  decode = (2 * data - 1) * scale
}
format ternary {
  scale: f32 per tensor = sum(abs(x)) / (rows * cols)
  data: i2 = clamp(x / scale, -1, 1)
  decode = data * scale
}
format companded { data: i8 = 30 * sqrt(abs(x)) * where(x < 0, -1, 1) decode = data * abs(data) / 900 }
format two_terms { high: e4m3 = x low: e4m3 = (x - high) * 16 decode = high + low / 16 }
format clipped { data: i8 = rint(clamp(x, -1, 1) * 127) decode = data / 127 }
format doubled { data: e4m3 = 2 * x decode = data }
format shifted { input bias per column data: e4m3 = x + bias decode = data }
format padded { pad 1048576x1048576 data: e4m3 = x decode = data }
"""


@pytest.fixture(scope="module")
def recipe():
    return lambda spec: spec and lang.parse(SPECS, f"{spec}()" if spec.isidentifier() else spec).recipe(BF16)


@pytest.mark.parametrize("name", lang.formats())
@pytest.mark.sampled(4)
def test_the_library_keeps_its_values_but_for_two_rotated_formats(name):
    recipe, is_rotated = lang.load(name).recipe(BF16), name in ("primus_mxfp4_hadamard", "te_nvfp4_hadamard")
    assert (rotations.is_rotated(recipe), rotations.keeps_values(recipe)) == (is_rotated, not is_rotated)


OWN = """
clipped turned_back binary ternary companded two_terms padded
narrow|nvfp4 flip|flip|mxfp8 turn|turns_in_decode
"""
ROTATED = """
flip|nf4 negate|nf4 reverse|nf4 shift|nf4 permute|nf4 reflect|nf4 unscaled|nf4 normed_turn|nf4 normed_flip|nf4
gated_turn|nf4 turns_in_decode turns_unseen binary(transform=hadamard_16) turn|int8_2of4
"""
CHANGED = """
rms_norm|nf4 silu_mul|nf4 smooth|nf4 centre|nf4 weigh|nf4 falling|nf4 difference|nf4 doubled shifted
"""
KINDS = {"own": OWN.split(), "rotated": ROTATED.split(), "changed": CHANGED.split()}


@pytest.mark.parametrize(("spec", "kind"), [(spec, kind) for kind in KINDS for spec in KINDS[kind]])
def test_what_the_decoded_values_are(recipe, spec, kind):
    found = recipe(spec)
    assert (rotations.keeps_values(found), rotations.is_rotated(found)) == (kind == "own", kind == "rotated")


@pytest.mark.parametrize(
    ("a", "w", "cancels"),
    [
        ("te_nvfp4_hadamard", "signed_hadamard | mxfp8", True),
        ("turn | mxfp8", "primus_mxfp4_hadamard", True),
        ("unscaled | quarter | mxfp8", "turns_in_decode", True),
        ("unscaled | mxfp8", "sixteenth | mxfp8", True),
        ("shift | flip | mxfp8", "shift | flip | nf4", True),
        ("rms_norm | turn | mxfp8", "turn | nf4", True),
        ("normed_turn | mxfp8", "turn | nf4", True),
        ("gated_turn | mxfp8", "turn | nf4", True),
        ("silu_mul | mxfp8", "turned_back", True),
        ("te_nvfp4_hadamard", "primus_mxfp4_hadamard", False),
        ("turn(n = 32) | mxfp8", "turn | mxfp8", False),
        ("unscaled | mxfp8", "unscaled | mxfp8", False),
        ("shift | flip | mxfp8", "flip | shift | nf4", False),
        ("silu_mul | mxfp8", "te_nvfp4_hadamard", False),
        (None, "flip | mxfp8", False),
    ],
)
def test_whether_rotations_cancel(recipe, a, w, cancels):
    assert rotations.cancel(recipe(a), recipe(w)) == rotations.cancel(recipe(w), recipe(a), 192) == cancels


def test_a_rotation_that_is_padded_and_cropped_cancels_only_in_whole_runs(recipe):
    rotated = recipe("primus_mxfp4_hadamard")
    rotations.require_cancelling(rotated, rotated, 48)
    with pytest.raises(QdslError, match="a multiple of 16 wide, and are 40"):
        rotations.require_cancelling(rotated, rotated, 40)
    with pytest.raises(
        QdslError, match=r"rotations of plain values and primus_mxfp4_hadamard\w* do not cancel"
    ):
        rotations.require_cancelling(None, rotated)
