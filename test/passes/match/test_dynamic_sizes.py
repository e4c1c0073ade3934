"""Graphs with `?`: what folds, and that one program gives the static graph's values at every size."""

from functools import cache

import numpy as np
import pytest

import rockgen
from rockgen import driver
from rockgen.tools.rockgen_main import main
from support.matching import as_tuple, match
from support.oracle import run_oracle
from support.tosa_text import Dynamic

SIZES = [{"B": 1, "Sq": 1, "Sk": 1}, {"B": 3, "Sq": 5, "Sk": 18}, {"B": 2, "Sq": 34, "Sk": 71}]
D = 8


def lengths(f):
    return f.length("B"), f.length("Sq"), f.length("Sk")


def qkv(f, heads=2, kv_heads=2):
    batch, rows, keys = lengths(f)
    return f.data(batch, heads, rows, D), f.data(batch, kv_heads, keys, D), f.data(batch, kv_heads, keys, D)


def positions(f, dtype="i64"):
    """Of the rows, with the last row at the last key, and of the keys."""
    _, rows, keys = lengths(f)
    return (f.arange(rows, dtype) + f.number(keys - rows, dtype)).reshape(rows, 1), f.arange(keys, dtype).reshape(
        1, keys
    )


def masked(hidden, fill=-np.inf):
    def build(f):
        q, k, v = qkv(f)
        return (q @ k.mT).fill(hidden(f, *positions(f)), fill).softmax() @ v

    return build


def plain(f):
    q, k, v = qkv(f)
    return (q @ k.mT * 0.25).softmax() @ v


def with_lse(f):
    q, k, v = qkv(f)
    scores = q @ k.mT
    return scores.softmax() @ v, scores.logsumexp()


def grouped(f):
    """Heads last in memory, and K and V expanded and reshaped."""
    batch, rows, keys = lengths(f)
    q = f.data(batch, rows, 6 * D).reshape(batch, rows, 6, D).permute(0, 2, 1, 3)
    k, v = (f.data(batch, keys, 2, D).permute(0, 2, 1, 3).repeat(3, 1) for _ in range(2))
    return ((q @ k.mT).softmax() @ v).permute(0, 2, 1, 3).reshape(batch, rows, 6 * D)


def heads_in_rows(f):
    batch, rows, keys = lengths(f)
    q, k, v = qkv(f, heads=4)
    scores = (q.reshape(batch, 2, 2 * rows, D) @ k.mT).reshape(batch, 4, rows, keys)
    i, j = positions(f)
    return scores.fill(j > i).softmax().reshape(batch, 2, 2 * rows, keys) @ v


def packed(f):
    """One buffer holds Q, K and V, and only the last rows ask."""
    batch, rows, keys = lengths(f)
    parts = f.data(batch, keys, 3, 2, D).permute(2, 0, 3, 1, 4)
    bias = f.data(batch, 1, rows, keys)
    q, k, v = (parts.slice(0, number, 1).reshape(batch, 2, keys, D) for number in range(3))
    return (q.slice(2, keys - rows, rows) @ k.mT + bias).softmax() @ v


def decode(f):
    batch, past = f.length("B"), f.length("Sk")
    f.data(past, 1)
    q, k, v = f.data(batch, 2, 1, D), f.data(batch, 2, past + 1, D), f.data(batch, 2, past + 1, D)
    j = f.arange(past + 1)
    return (q @ k.mT).fill((j > f.number(past)) | (j < f.number(past - 6))).softmax() @ v


def half_of_the_keys(f):
    q, k, v = qkv(f)
    keys = f.length("Sk")
    k, v = (x.slice(2, keys // 2, keys - keys // 2) for x in (k, v))
    return (q @ k.mT).softmax() @ v


def stored_triangle(f):
    _, rows, keys = lengths(f)
    q, k, v = qkv(f)
    hidden = f.const(~np.tri(80, dtype=bool), "i1").slice(0, 0, rows).slice(1, 0, keys)
    return (q @ k.mT).fill(hidden).softmax() @ v


def last_valid(f, dtype="i32"):
    return f.integers([0, 7, 3], f.length("B"), 1, 1, 1, dtype=dtype)


def window_behind_p(f):
    q, k, v = qkv(f)
    last, j = last_valid(f), f.arange(f.length("Sk"), "i32")
    return (q @ k.mT).fill((j > last) | (j < last - 2)).softmax() @ v


def alibi(f):
    q, k, v = qkv(f)
    i, j = positions(f)
    return (q @ k.mT + (j - i).cast("f32") * f.data(1, 2, 1, 1)).softmax() @ v


def relative_bias(f):
    """T5's: a table of buckets by distance, and a table of biases by bucket and head."""
    q, k, v = qkv(f)
    i, j = positions(f)
    buckets = f.const([3, 0, 1, 1, 2, 0, 3], "i32").take((j - i).maximum(-3).minimum(3) + 3)
    bias = f.data(2, 4, dtype="f16").mT.cast("f32").take(buckets).permute(2, 0, 1)
    return (q @ k.mT + bias).softmax() @ v


def blocks(f):
    count = f.length("B", 2**16)
    q, k, v = (f.data(1, 1, count * 16, D) for _ in range(3))
    hidden = f.integers([1, 0, 1, 1, 1, 0, 0], count, count).repeat(16, 0).repeat(16, 1).equals(0)
    return (q @ k.mT).fill(hidden).softmax() @ v


def pages(f):
    batch, count, pool = f.length("B", 2**8), f.length("Sq", 2**10), f.length("Sk", 2**16)
    table = f.integers([2, 0, 1, 9, 5] if f.at and pool > 9 else 0, batch, count)
    k, v = (f.data(pool, 4, D).take(table).reshape(batch, count * 4, D) for _ in range(2))
    return (f.data(batch, 1, D) @ k.mT).softmax() @ v


def two_layers(f):
    q, k, v = qkv(f)
    return (((q @ k.mT).softmax() @ v) @ k.mT).softmax() @ v


CAUSAL = {"causal": True, "offset": True}
# With the masks that fold, and how many stay in the score region.
GRAPHS = {
    "plain": (plain, {}, 0),
    "lse": (with_lse, {}, 0),
    "grouped": (grouped, {}, 0),
    "packed": (packed, {}, 0),
    "half": (half_of_the_keys, {}, 0),
    "stored": (stored_triangle, {"causal": True}, 0),
    "blocks": (blocks, {}, 0),
    "pages": (pages, {}, 0),
    "layers": (two_layers, {}, 0),
    "heads_in_rows": (heads_in_rows, CAUSAL, 0),
    "decode": (decode, {"P": True, "L": 6}, 0),
    "window_behind_p": (window_behind_p, {"P": True, "L": 2}, 0),
    "alibi": (alibi, {}, 0),
    "relative_bias": (relative_bias, {}, 0),
    "top_left": (masked(lambda f, i, j: j > f.arange(i.shape[0]).reshape(*i.shape)), {"causal": True}, 0),
    "band": (masked(lambda f, i, j: (j > i) | (i - j > 3)), {**CAUSAL, "C": 3}, 0),
    "finite_fill": (masked(lambda f, i, j: j > i - 2, -1e9), CAUSAL, 0),
    "padded": (masked(lambda f, i, j: j > f.number(j.shape[1] - 1) - last_valid(f, "i64")), {"P": True}, 0),
    "second_half": (masked(lambda f, i, j: j < f.number(j.shape[1] // 2)), {"F": True}, 0),
    "growing_band": (masked(lambda f, i, j: (j > i) | (i - j > f.number(j.shape[1] // 2))), CAUSAL, 1),
    # The sum wraps around in 8 bits, which a bound would not.
    "narrow": (masked(lambda f, i, j: j.cast("i8") > i.cast("i8") + 100, -5.0), {}, 1),
}
# Without rock.iota and rock.size, these are plain TOSA.
UNDESCRIBED = ["plain", "grouped", "packed", "half", "stored"]
QUICK = ["packed", "grouped", "growing_band", "relative_bias"]


def written(build, **options):
    function = Dynamic(**options)
    return function.text(*as_tuple(build(function))), function.inputs


@pytest.mark.parametrize("name", GRAPHS)
def test_folds(name):
    build, masks, unfolded = GRAPHS[name]
    found = match(written(build)[0])
    assert found.attentions, found.text
    assert not found.host_ops, found.text
    assert (found.attentions[0].masks, len(found.attentions[0].unfolded)) == (masks, unfolded), found.text


def check(name, program, sizes):
    static, inputs = written(GRAPHS[name][0], at=sizes)
    for found, wanted in zip(as_tuple(program(*inputs)), as_tuple(run_oracle(static, inputs)), strict=True):
        np.testing.assert_allclose(found, np.nan_to_num(wanted), rtol=0, atol=2e-5, err_msg=str(sizes))


@cache
def compiled(name):
    return rockgen.compile(written(GRAPHS[name][0], described=name not in UNDESCRIBED)[0], arch="gfx942")


@pytest.mark.parametrize("name", GRAPHS)
def test_one_program_for_all_sizes(name, full):
    if name not in QUICK and not full:
        pytest.skip("runs with --full")
    for sizes in SIZES:
        check(name, compiled(name), sizes)


def test_a_static_gather_is_a_lookup_too():
    found = match(written(relative_bias, at={"B": 1, "Sq": 600, "Sk": 600})[0])
    assert "rock.lookup" in found.text and not found.host_ops


def test_a_saved_program_checks_its_sizes(tmp_path):
    compiled("packed").save(tmp_path / "packed.rockgen")
    program = rockgen.load(tmp_path / "packed.rockgen")
    with pytest.raises(rockgen.RockgenError, match="slice would start at -2"):
        program(np.zeros((1, 3, 3, 2, D), np.float32), np.zeros((1, 1, 5, 3), np.float32))
    with pytest.raises(rockgen.RockgenError, match=r"arg1 must have shape \[2, 1, 2, 3\], got \[1, 1, 2, 3\]"):
        program(np.zeros((2, 3, 3, 2, D), np.float32), np.zeros((1, 1, 2, 3), np.float32))
    with pytest.raises(rockgen.RockgenError, match="arg0_dim0 must be from 1 to 16777216, got 0"):
        program(np.zeros((0, 3, 3, 2, D), np.float32), np.zeros((0, 1, 2, 3), np.float32))


def test_a_reshape_infers_its_minus_one():
    """The leading axis holds batch and heads, so it must be a multiple of 4."""
    f = Dynamic(described=False)
    count, keys = f.length("B") * 4, f.length("Sk")
    q, k, v = f.data(count, 1, D), f.data(count, keys, D), f.data(count, keys, D)
    output = (q @ k.mT).softmax() @ v
    output = f.op("tosa.reshape", [output, f.shape([-1, 4 * D])], (f.length("B"), 4 * D), "f32")
    text = driver.emit(f.text(output), "rock")
    assert "rock.multiple_of = 4" in text and "must be a multiple of 4" in text and "tosa." not in text


def gated(f):
    return plain(f).map("tanh")


def in_f64(f):
    return plain(f).cast("f64").map("tanh")


def dynamic_head_dim(f):
    q, k, v = (f.data(1, 4, f.length("D")) for _ in range(3))
    return (q @ k.mT).softmax() @ v


def test_the_host_refuses_dynamic_sizes():
    with pytest.raises(rockgen.RockgenError, match="tanh is in no kernel, and the host runs only"):
        rockgen.compile(written(in_f64, described=False)[0], arch="gfx942")


def test_a_dynamic_head_dim_leaves_two_gemms():
    report = rockgen.compile(written(dynamic_head_dim, described=False)[0], arch="gfx942").report
    assert (len(report["gemms"]), report["host_ops"]) == (2, [])
    assert "a head dim is dynamic" in report["not_taken"][0]


# As MIGraphX spells it: flat buffers, Q sliced from a packed one, and sizes computed as indices.
FLAT = """
func.func @flat(%qkv: tensor<?xf32>, %k: tensor<?xf32>, %v: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %row = arith.constant 48 : index
  %block = arith.constant 40 : index
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %shift = "tosa.const"() <{values = dense<0> : tensor<1xi8>}> : () -> tensor<1xi8>
  %n = tensor.dim %qkv, %c0 : tensor<?xf32>
  %b = arith.divui %n, %row : index
  %m = tensor.dim %k, %c0 : tensor<?xf32>
  %bk = arith.divsi %m, %block : index
  %packed = tensor.expand_shape %qkv [[0, 1, 2, 3]] output_shape [%b, 3, 2, 8] : tensor<?xf32> into tensor<?x3x2x8xf32>
  %q = tensor.extract_slice %packed[0, 0, 1, 0] [%b, 2, 1, 8] [1, 2, 1, 1] : tensor<?x3x2x8xf32> to tensor<?x2x8xf32>
  %kt = tensor.expand_shape %k [[0, 1, 2]] output_shape [%bk, 8, 5] : tensor<?xf32> into tensor<?x8x5xf32>
  %vs = tensor.expand_shape %v [[0, 1, 2]] output_shape [%b, 5, 8] : tensor<?xf32> into tensor<?x5x8xf32>
  %s = tosa.matmul %q, %kt, %zero, %zero
    : (tensor<?x2x8xf32>, tensor<?x8x5xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<?x2x5xf32>
  %max = tosa.reduce_max %s {axis = 2 : i32} : (tensor<?x2x5xf32>) -> tensor<?x2x1xf32>
  %shifted = tosa.sub %s, %max : (tensor<?x2x5xf32>, tensor<?x2x1xf32>) -> tensor<?x2x5xf32>
  %e = tosa.exp %shifted : (tensor<?x2x5xf32>) -> tensor<?x2x5xf32>
  %sum = tosa.reduce_sum %e {axis = 2 : i32} : (tensor<?x2x5xf32>) -> tensor<?x2x1xf32>
  %r = tosa.reciprocal %sum : (tensor<?x2x1xf32>) -> tensor<?x2x1xf32>
  %p = tosa.mul %e, %r, %shift : (tensor<?x2x5xf32>, tensor<?x2x1xf32>, tensor<1xi8>) -> tensor<?x2x5xf32>
  %o = tosa.matmul %p, %vs, %zero, %zero
    : (tensor<?x2x5xf32>, tensor<?x5x8xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<?x2x8xf32>
  %flat = tensor.collapse_shape %o [[0, 1, 2]] : tensor<?x2x8xf32> into tensor<?xf32>
  return %flat : tensor<?xf32>
}
"""


def test_flat_buffers_with_a_dynamic_batch():
    program, random = rockgen.compile(FLAT, arch="gfx942"), np.random.default_rng(0)
    for batch in (1, 3):
        qkv, k, v = (random.standard_normal((batch, *shape), np.float32) for shape in ((3, 2, 8), (8, 5), (5, 8)))
        weights = np.exp(qkv[:, ::2, 1] @ k)
        wanted = weights / weights.sum(2, keepdims=True) @ v
        np.testing.assert_allclose(program(qkv.ravel(), k.ravel(), v.ravel()), wanted.ravel(), atol=1e-5)
    with pytest.raises(rockgen.RockgenError, match="must be a multiple of 48"):
        program(np.zeros(50, np.float32), k[0].ravel(), v[0].ravel())


def test_the_op_that_hides_a_size_is_named():
    with pytest.raises(rockgen.RockgenError, match=r":12:\d+: tensor.expand_shape gives a tensor<\?x3x2x8xf32> whose"):
        rockgen.compile(FLAT.replace("arith.divui", "arith.xori"), arch="gfx942")


def test_a_graph_whose_arguments_are_static_becomes_static(tmp_path):
    static, inputs = written(gated, at=SIZES[1])
    signature, body = static.split("\n", 1)
    body = body.replace("x5x18x", "x?x?x").replace("x5x1x", "x?x1x")
    program = rockgen.compile(f"{signature}\n{body}", arch="gfx942")
    assert "?" in body and not program.report["host_ops"] and not program.plan.scalars
    np.testing.assert_allclose(program(*inputs), as_tuple(run_oracle(static, inputs))[0], atol=2e-5)
    (tmp_path / "graph.mlir").write_text(f"{signature}\n{body}")
    assert main([str(tmp_path / "graph.mlir"), "-arch", "gfx942", "-pv"]) == 0


def test_a_size_that_only_the_host_knows_stays_dynamic():
    program = rockgen.compile(
        """func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
          %any = tensor.cast %x : tensor<4xf32> to tensor<?xf32>
          %twice = arith.addf %any, %any : tensor<?xf32>
          %four = tensor.cast %twice : tensor<?xf32> to tensor<4xf32>
          %thrice = arith.addf %four, %x : tensor<4xf32>
          return %thrice : tensor<4xf32>
        }""",
        arch="gfx942",
    )
    assert program(np.arange(4, dtype=np.float32)).tolist() == [0, 3, 6, 9]


@pytest.mark.parametrize("name", ["flat", *GRAPHS])
def test_the_command_checks_a_dynamic_graph(name, full, tmp_path, capsys):
    if name not in ("flat", "packed", "growing_band") and not full:
        pytest.skip("runs with --full")
    path = tmp_path / "graph.mlir"
    path.write_text(FLAT if name == "flat" else written(GRAPHS[name][0], described=name not in UNDESCRIBED)[0])
    assert main([str(path), "-arch", "gfx942", "-pv"]) == 0
    output, notes = capsys.readouterr()
    assert output.startswith("[1 1 1]") and "runs with -sizes" in notes


@pytest.mark.parametrize(
    ("sizes", "status", "said"),
    [
        ("arg0_dim0=144", 0, "runs with -sizes arg0_dim0=144"),
        ("arg0_dim0=50", 1, "must be a multiple of 48"),
        ("batch=2", 1, "the sizes of @flat are arg0_dim0"),
        ("2", 1, "a list such as"),
    ],
)
def test_the_command_takes_sizes(sizes, status, said, tmp_path, capsys):
    (tmp_path / "graph.mlir").write_text(FLAT)
    assert main([str(tmp_path / "graph.mlir"), "-arch", "gfx942", "-ph", "-sizes", sizes]) == status
    assert said in capsys.readouterr().err
