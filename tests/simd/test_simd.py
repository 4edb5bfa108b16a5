"""The SIMD layer on every toolchain and in both precisions, against NumPy. driver.c applies the operations."""

import itertools
import math
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.toolchains import TOOLCHAINS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy on overflow and NaN, which are the point

SANITIZED = [toolchain.sanitized() for toolchain in TOOLCHAINS if toolchain.name == "gcc-portable"]

# The oracle, evaluated in long double, and the bound in ulp.
FUNCTIONS = {
    "vexp": (np.exp, 1.5),
    "vexpm1": (np.expm1, 2.5),
    "vlog": (np.log, 1.5),
    "vlog1p": (np.log1p, 2),
    "vtanh": (np.tanh, 3),
    "vsigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "verf": (np.vectorize(math.erf, otypes=[np.longdouble]), 2),  # NumPy has none; this one is float64
    "vsin": (np.sin, 1),
    "vcos": (np.cos, 1),
}


class Layer:
    def __init__(self, toolchain, bits, folder):
        self.toolchain = toolchain
        self.real = np.dtype(f"float{bits}")
        self.driver = toolchain.build([Path(__file__).with_name("driver.c")], {"FG_REAL_BITS": bits}, folder / "driver")
        self.lanes = int(toolchain.run(self.driver, "lanes"))

    def run(self, operation, data, dtype=None):
        return np.frombuffer(self.toolchain.run(self.driver, operation, stdin=data.tobytes()), dtype or self.real)

    def map(self, operation, *operands, dtype=None):
        """A lane-wise operation on arrays of any one length."""
        size = len(operands[0])
        vectors = [np.resize(operand, (-(-size // self.lanes), self.lanes)) for operand in operands]
        return self.run(operation, np.stack(vectors, axis=1), dtype)[:size]


@pytest.fixture(scope="module", params=TOOLCHAINS + SANITIZED, ids=str)
def layers(request, tmp_path_factory):
    return cache(lambda bits: Layer(request.param, bits, tmp_path_factory.mktemp("simd")))


@pytest.fixture(params=[32, 64])
def layer(request, layers):
    return layers(request.param)


def special_values(real):
    info = np.finfo(real)
    magnitudes = [0, info.smallest_subnormal, info.smallest_normal, info.eps, 0.5, 1, 2, 3, info.max, np.inf, np.nan]
    return np.array(magnitudes + [-value for value in magnitudes], real)


@cache
def arguments(real):
    """Special values, every binade, the ranges where functions vary, and the neighbours of each boundary."""
    rng, info, bits = np.random.default_rng(0), np.finfo(real), f"u{real.itemsize}"
    any_bits = np.frombuffer(rng.bytes(20_000 * real.itemsize), real)
    ranges = [rng.uniform(-limit, limit, 10_000) for limit in (0.01, 1, 2, 5, 25, -1.05 * np.log(info.tiny))]
    limits = np.log(np.array([info.max, info.smallest_normal, info.smallest_subnormal], np.float64))
    boundaries = [*limits, limits[2] - np.log(2), *(np.arange(0.5, 6) * np.log(2)), 0.25, 0.5, 0.75, 1, 1.5, 4]
    boundaries += [*(2.0 ** np.arange(info.nmant - 2, info.nmant + 3)), 2.0**-60, info.eps, info.smallest_normal]
    near = (np.array(boundaries, real).view(bits)[:, None] - 20 + np.arange(41, dtype=bits)).view(real).ravel()
    return np.concatenate([special_values(real), any_bits[~np.isnan(any_bits)], *ranges, near, -near], dtype=real)


@cache
def exact_values(name, real):
    return FUNCTIONS[name][0](arguments(real).astype(np.longdouble))


def ulp_errors(got, exact):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    rounded = exact.astype(got.dtype)
    ulp = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max / 1.5))
    errors = np.where(np.isfinite(rounded) & np.isfinite(got), np.abs(got - exact) / ulp, np.inf)
    errors[(np.isinf(rounded) & (got == rounded)) | (np.isnan(rounded) & np.isnan(got))] = 0
    errors[(exact == 0) & ((got != 0) | (np.signbit(got) != np.signbit(exact)))] = np.inf
    return errors


def assert_identical(got, expected):
    """Equal, down to the sign of zero. All NaNs count as one."""
    np.testing.assert_array_equal(got, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def all_pairs(real):
    return np.array(list(itertools.product(special_values(real), repeat=2))).T


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_within_its_bound_in_any_lane(layer, name):
    if np.finfo(np.longdouble).nmant <= np.finfo(layer.real).nmant:
        pytest.skip("long double is no wider than double here")
    x = arguments(layer.real)
    reordered = np.random.default_rng(1).permutation(len(x))[:5000]
    got, again = np.split(layer.map(name, np.concatenate([x, x[reordered]])), [len(x)])
    errors = ulp_errors(got, exact_values(name, layer.real))
    worst = errors.argmax()
    assert errors[worst] <= FUNCTIONS[name][1], f"{name}({x[worst]!r}) = {got[worst]!r}"
    assert_identical(again, got[reordered])


def test_saturating_functions_reach_their_limits_and_stay_within_them(layer):
    x = np.concatenate([np.array([-np.inf, np.inf], layer.real), arguments(layer.real)])
    for name, lowest, highest in [("vtanh", -1, 1), ("verf", -1, 1), ("vsigmoid", 0, 1), ("vexpm1", -1, np.inf)]:
        got = layer.map(name, x)
        assert (got[0], got[1]) == (np.nanmin(got), np.nanmax(got)) == (lowest, highest)
    assert layer.map("vexp", np.array([0, -0.0, -np.inf], layer.real)).tolist() == [1, 1, 0]


def test_pow(layer):
    ordinary = np.random.default_rng(0).uniform([[0], [-9]], 9, (2, 1000))
    a, b = np.concatenate([all_pairs(layer.real), ordinary], axis=1, dtype=layer.real)
    exact = np.power(a.astype(np.longdouble), b.astype(np.longdouble))
    assert ulp_errors(layer.map("vpow", a, b), exact).max() <= 1


def test_atan2(layer):
    ordinary = np.random.default_rng(0).normal(size=(2, 20_000))
    y, x = np.concatenate([all_pairs(layer.real), ordinary], axis=1, dtype=layer.real)
    exact = np.arctan2(y.astype(np.longdouble), x.astype(np.longdouble))
    assert ulp_errors(layer.map("vatan2", y, x), exact).max() <= 3


def test_sine_and_cosine_beside_their_zeros(layer):
    x = (np.random.default_rng(0).integers(1 << 20, size=20_000) * (np.pi / 2)).astype(layer.real)
    for name, oracle in [("vsin", np.sin), ("vcos", np.cos)]:
        assert ulp_errors(layer.map(name, x), oracle(x.astype(np.longdouble))).max() <= 1


def test_exact_functions(layer):
    x = arguments(layer.real)
    for name, oracle in [("vabs", np.abs), ("vsqrt", np.sqrt), ("vfloor", np.floor), ("vstream_real", np.copy)]:
        assert_identical(layer.map(name, x), oracle(x))


def test_splats_keep_every_value(layer):
    x = special_values(layer.real)
    vectors = np.ones((len(x), layer.lanes), layer.real)
    vectors[:, 0] = x
    assert_identical(layer.run("vsplat", vectors), x.repeat(layer.lanes))
    assert_identical(layer.run("vload_splat_real", x), x.repeat(layer.lanes))


def test_fma_is_fused_except_on_portable(layer):
    eps = np.finfo(layer.real).eps
    a, b, c = np.array([[1 + eps, 2], [1 - eps, 3], [-1, 5]], layer.real)
    assert layer.map("vfma", a, b, c).tolist() == [0 if layer.toolchain.target == "portable" else -eps * eps, 11]


def test_comparisons_and_extremes_treat_nan_as_torch_does(layer):
    a, b = all_pairs(layer.real)
    oracles = {"vlt": a < b, "vle": a <= b, "veq": a == b, "vne": a != b}
    for name, expected in (oracles | {"vmax": np.maximum(a, b), "vmin": np.minimum(a, b)}).items():
        np.testing.assert_array_equal(layer.map(name, a, b), expected, err_msg=name)
    for name in ("relu", "relu_reversed"):  # a constant operand invites the compiler to swap the two
        np.testing.assert_array_equal(layer.map(name, a), np.maximum(a, 0), err_msg=name)


def test_reductions_see_every_lane(layer):
    # Small powers of two make sums and products exact in any order.
    x = np.random.default_rng(0).choice([-4, -2, -1, 0.5, 1, 2, 8], (6, layer.lanes, layer.lanes)).astype(layer.real)
    for block, value in zip(x, [np.nan, np.inf, -np.inf, 64, -64], strict=False):
        np.fill_diagonal(block, value)
    for name in ("sum", "prod", "max", "min"):
        assert_identical(layer.run(f"vlanes_{name}", x), getattr(np, name)(x, axis=2).ravel())


def test_transposed_sums_depend_only_on_their_own_vector(layer):
    rng, lanes = np.random.default_rng(0), layer.lanes
    pool = rng.standard_normal((40, lanes)).astype(layer.real)
    pool[:3, 0] = np.nan, np.inf, -np.inf
    alone = layer.run("vlanes_sum", pool)
    np.testing.assert_allclose(alone, pool.sum(axis=1, dtype=np.float64), atol=32 * np.finfo(layer.real).eps)
    picks = rng.integers(len(pool), size=(200, lanes))
    sums = layer.run("vlanes_sums", pool[picks]).reshape(-1, lanes, lanes)
    for n in range(1, lanes + 1):
        assert_identical(sums[:, n - 1, :n], alone[picks[:, :n]])


def test_uniform_follows_its_formula(layer):
    def mix(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    extremes = list(itertools.product([0, 1, -1, 2**32 - 3, 2**32, 2**63 - 1, -(2**63)], repeat=3))
    cases = np.concatenate([extremes, np.random.default_rng(0).integers(-(2**63), 2**63, (500, 3))])
    (seed, edge, first), (seed_high, edge_high, _) = cases.T.astype(np.uint32), (cases.T >> 32).astype(np.uint32)
    key = mix(mix(seed ^ edge) + seed_high + edge_high)
    counters = first[:, None] + np.arange(1, layer.lanes + 1, dtype=np.uint32)
    expected = (mix(key[:, None] + counters * np.uint32(0x9E3779B9)) >> 8) * 2.0**-24
    np.testing.assert_array_equal(layer.run("vuniform", cases), expected.ravel())


def decode(storage, codes):
    if storage == "f16":
        return codes.view(np.float16).astype(np.float32)
    return (codes.astype(np.uint32) << 16).view(np.float32)


def encode(storage, x):
    """The nearest code by search, ties to the even one: nothing like the bit tricks under test."""
    values = decode(storage, np.arange(0x8000, dtype=np.uint16)).astype(np.float64)
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])  # infinity rounds as if it were the next value
    midpoints = (values[:-1] + values[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(x), side) for side in ("left", "right"))
    return (np.where(down % 2 == 0, down, up) + 0x8000 * np.signbit(x)).astype(np.uint16)


@pytest.mark.parametrize(("storage", "bits"), [("real", 32), ("real", 64), ("bf16", 32), ("f16", 32)])
def test_loads_and_stores_touch_only_their_own_values(layers, storage, bits):
    layer = layers(bits)
    values = np.arange(1, layer.lanes + 1, dtype=layer.real)
    stored = values if storage == "real" else encode(storage, values)
    assert layer.toolchain.run(layer.driver, f"bounds_{storage}", stdin=stored.tobytes()) == b"in bounds"


@pytest.mark.parametrize("storage", ["bf16", "f16"])
def test_every_half_value_loads_exactly(layers, storage):
    layer, codes = layers(32), np.arange(65536, dtype=np.uint16)
    assert_identical(layer.map(f"vload_{storage}", codes), decode(storage, codes))
    assert_identical(layer.run(f"vload_splat_{storage}", codes[::64]), decode(storage, codes[::64]).repeat(layer.lanes))


@pytest.mark.parametrize("storage", ["bf16", "f16"])
def test_half_stores_round_to_nearest_even(layers, storage):
    layer = layers(32)
    values = decode(storage, np.arange(65536, dtype=np.uint16))
    midpoints = ((values[:-1].astype(np.float64) + values[1:]) / 2).astype(np.float32)
    # Where each type overflows, and NaNs whose payload is all in the dropped bits or would carry.
    edges = np.array([0x477FF000, 0x7F7F8000, 0x7F800002, 0x7FFFFFFE, 0xFF800002, 0xFFFFFFFE], np.uint32)
    centres = np.concatenate([values.view(np.uint32), midpoints.view(np.uint32), edges])
    x = np.concatenate(
        [*(bits.view(np.float32) for bits in (centres - 1, centres, centres + 1)), arguments(layer.real)]
    )
    got = layer.map(f"vstore_{storage}", x, dtype=np.uint16)
    assert_identical(decode(storage, got), np.where(np.isnan(x), x, decode(storage, encode(storage, x))))
