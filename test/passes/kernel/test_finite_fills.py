"""Hidden keys with a finite score, in handwritten rock IR, against the same attention written out in NumPy."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest

import rockgen

LOWEST = float(np.finfo(np.float32).min)
BATCH, HEADS, KV_HEADS, DEPTH, PAGE, BLOCK = 3, 4, 2, 32, 20, 32
TYPE_NAMES = {"float16": "f16", "float32": "f32", "int32": "i32", "int8": "i8"}
GRAPH = """
func.func @f({arguments}) -> ({described_results}) {{
  %o:{count} = "rock.attention"({operands}) ({{
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %last_key: i32, %bias: f32, %block: i8):
    %fill = arith.constant {fill:.17e} : f32
    %true = arith.constant true
    %visible = arith.addf %s, %bias : f32
    %in_range = arith.cmpi sle, %j, %last_key : i32
    %in_past = arith.cmpi sle, %j, %i : i32
    %in_block = arith.trunci %block : i8 to i1
    %in_bounds = arith.andi %in_range, {causal} : i1
    %kept = arith.andi %in_bounds, {blocks} : i1
    %lowered = arith.addf %visible, %fill : f32
    %any = arith.select %kept, %visible, {hidden} : f32
    "rock.yield"{yielded} -> ()
  }}) {{{attributes}, operandSegmentSizes = array<i32: 1, 1, 1, {bounds}, 0, 0, 1>,
      resultSegmentSizes = array<i32: 1, {has_lse}>}} : ({operand_types}) -> ({results})
  return {returned} : {results}
}}
"""


@dataclass(frozen=True)
class Case:
    """Key j is kept if j <= last[b], and under the optional rules. `own` is added to each row's scores."""

    rows: int = 1
    keys: int = 300
    fill: float = -1e9
    adds: bool = False  # The fill is added to a hidden score, and does not replace it.
    folded: bool = True
    dtype: type = np.float16
    value_depth: int = DEPTH
    lse: bool = True
    causal: bool = False
    blocks: bool = False
    pages: bool = False
    sinks: bool = False
    splits: int = 1
    split_length: int | None = None
    dynamic: bool = False
    config: str | None = None

    def data(self, last=(-1, 40, 299), own=0.0):
        random = np.random.default_rng(12)
        arrays = {
            "q": random.normal(size=(BATCH, HEADS, self.rows, DEPTH)).astype(self.dtype),
            "k": random.normal(size=(BATCH, KV_HEADS, self.keys, DEPTH)).astype(self.dtype),
            # The slope shows a wrong weight of any run of keys, and the noise a wrong lane.
            "v": random.normal(
                np.linspace(-2, 2, self.keys)[:, None], size=(BATCH, KV_HEADS, self.keys, self.value_depth)
            ).astype(self.dtype),
            "p": np.int32(last),
            "last": np.int32(last).reshape(BATCH, 1, 1, 1),
            "own": np.broadcast_to(np.float32(own), (BATCH, HEADS, self.rows, 1)).copy(),
            "present": np.ones((1, 1, 1, 1), np.int8),
        }
        if self.adds:  # Whole scores, whose sum with the fill rounds alike in any order of summation.
            arrays["q"], arrays["k"] = np.round(arrays["q"]), np.round(arrays["k"])
        if self.sinks:
            arrays["sinks"] = np.float32([1, -math.inf, self.fill, LOWEST])
        if self.blocks:
            grid = random.integers(2, size=(1, HEADS, -(-self.rows // BLOCK), -(-self.keys // BLOCK)), dtype=np.int8)
            grid[:, 1, 0] = 0
            arrays["blockMask"] = grid
            arrays["present"] = grid.repeat(BLOCK, 2).repeat(BLOCK, 3)[..., : self.rows, : self.keys].copy()
        return arrays

    def expected(self, arrays):
        """Scores are f32, as in a graph. The rest is f64."""
        q, k, v = (np.float64(arrays[name]).repeat(HEADS // arrays[name].shape[1], 1) for name in "qkv")
        key, fill = np.arange(k.shape[2]), np.float32(self.fill)
        visible = np.float32(q @ k.swapaxes(2, 3) / 4) + arrays["own"]
        kept = (key <= arrays["last"]) & (arrays["present"] == 1)
        if self.causal:
            kept = kept & (key <= np.arange(self.rows)[:, None])
        scores = np.float64(np.where(kept, visible, visible + fill if self.adds else fill))
        if self.sinks:
            sinks = np.broadcast_to(arrays["sinks"][:, None, None], (BATCH, HEADS, self.rows, 1))
            scores, v = np.concatenate([scores, sinks], 3), np.concatenate([v, 0 * v[:, :, :1]], 2)
        if self.split_length is None:
            return softmax_times(scores, v)
        cuts = [slice(start, start + self.split_length) for start in range(0, self.keys, self.split_length)]
        parts = [softmax_times(scores[..., cut], v[:, :, cut]) for cut in cuts]
        return [np.stack(results, 2) for results in zip(*parts, strict=True)]

    def arguments(self, arrays):
        if not self.pages:
            return arrays
        table = np.random.default_rng(0).permutation(BATCH * self.keys // PAGE).astype(np.int32)

        def pool(cache):
            pages = cache.reshape(BATCH, KV_HEADS, -1, PAGE, cache.shape[3]).swapaxes(1, 2)
            return pages.reshape(-1, *pages.shape[2:])[np.argsort(table)]

        return arrays | {"k": pool(arrays["k"]), "v": pool(arrays["v"]), "blockTable": table.reshape(BATCH, -1)}

    def compile(self, arch, hidden_score=True):
        arrays = self.arguments(self.data())
        types = {name: tensor_type(array.shape, array.dtype) for name, array in arrays.items()}
        leading = [BATCH, HEADS, *[self.splits] * (self.splits > 1), self.rows]
        results = [([*leading, self.value_depth], self.dtype), *[(leading, np.float32)] * self.lse]
        notes, result_notes, scalars = dict.fromkeys(types, ""), [""] * len(results), []
        if self.dynamic:
            for name, axis in ("q", "rows"), ("k", "keys"), ("v", "keys"), ("own", "rows"):
                shape = [*arrays[name].shape[:2], axis, arrays[name].shape[3]]
                types[name], notes[name] = tensor_type(shape, arrays[name].dtype), described(name, shape)
            results = [([*shape[:2], "rows", *shape[3:]], dtype) for shape, dtype in results]
            result_notes = [described(name, shape) for name, (shape, _) in zip(("o", "lse"), results, strict=False)]
            scalars = [
                f'%{name}: i32 {{rock.name = "{name}", rock.range = [1, 4096], rock.typical = {getattr(self, name)}}}'
                for name in ("rows", "keys")
            ]
        result_types = [tensor_type(*result) for result in results]
        extras = [name for name in ("sinks", "blockMask", "blockTable") if name in arrays]
        operands, bundled = ["q", "k", "v", *["p"] * self.folded], ["last", "own", "present", *extras]
        attributes = {
            "scale = 0.25": True,
            f"hiddenScore = {self.fill:.17e}": self.folded and hidden_score,
            "causal": self.causal and self.folded,
            f"extras = {extras}".replace("'", '"'): extras,
            f"blockSize = array<i64: {BLOCK}, {BLOCK}>": self.blocks,
            f"splitKV = {self.splits}": self.splits > 1,
            f"splitLength = {self.split_length}": self.split_length,
        }
        yielded = ["%any"] if not self.folded else ["%visible", "%any"] if hidden_score else ["%visible"]
        bundle_types = ", ".join(types[name] for name in bundled)
        text = GRAPH.format(
            arguments=", ".join([*(f"%{name}: {types[name]}{notes[name]}" for name in types), *scalars]),
            described_results=", ".join(map(str.__add__, result_types, result_notes)),
            count=len(results),
            operands=", ".join(f"%{name}" for name in [*operands, "inputs"]),
            fill=self.fill if hidden_score else 0,
            causal="%in_past" if self.causal else "%true",
            blocks="%in_block" if self.blocks else "%true",
            hidden="%lowered" if self.adds else "%fill",
            yielded=f"({', '.join(yielded)}) : ({', '.join(['f32'] * len(yielded))})",
            attributes=", ".join(text for text, is_set in attributes.items() if is_set),
            bounds=int(self.folded),
            has_lse=int(self.lse),
            operand_types=", ".join([*(types[name] for name in operands), f"tuple<{bundle_types}>"]),
            results=", ".join(result_types),
            returned=", ".join(f"%o#{number}" for number in range(len(results))),
        )
        names = ", ".join(f"%{name}" for name in bundled)
        bundle = f"  %inputs = builtin.unrealized_conversion_cast {names} : {bundle_types} to tuple<{bundle_types}>\n"
        return rockgen.compile(text.replace("  %o:", bundle + "  %o:"), arch=arch, perf_config=self.config)

    def run(self, program, arrays):
        extents = {"rows": self.rows, "keys": self.keys} if self.dynamic else {}
        results = program(*self.arguments(arrays).values(), **extents)
        return results if self.lse else (results,)

    def check(self, program, **data):
        arrays = self.data(**data)
        self.assert_close(self.run(program, arrays), self.expected(arrays))

    def assert_close(self, results, expected):
        """Weights and results are rounded to the type, and V reaches about 5."""
        np.testing.assert_allclose(
            results[0], expected[0], rtol=0, atol={np.float16: 4e-3, np.float32: 1e-5}[self.dtype]
        )
        if self.lse:
            np.testing.assert_allclose(results[1], expected[1], rtol=2**-23, atol=1e-5)


def softmax_times(scores, values):
    row_max = scores.max(-1, keepdims=True)
    weights = np.exp(scores - row_max)
    total = weights.sum(-1, keepdims=True)
    return weights / total @ values, (row_max + np.log(total))[..., 0]


def tensor_type(shape, dtype):
    extents = ["?" if isinstance(extent, str) else str(extent) for extent in shape]
    return f"tensor<{'x'.join(extents)}x{TYPE_NAMES[np.dtype(dtype).name]}>"


def described(name, shape):
    return f" {{rock.name = '{name}', rock.shape = {shape}}}".replace("'", '"')


CASES = {
    "decode": Case(),
    "decode-unsplit": Case(config="splits=1", lse=False),
    "decode-balanced": Case(config="splits=3,balanced=1", fill=LOWEST),
    "prefill": Case(rows=70, causal=True, fill=LOWEST),
    "prefill-split": Case(rows=70, config="splits=2", fill=-1e4, lse=False),
    "f32": Case(rows=5, dtype=np.float32, fill=-1e4),
    "mild-fill": Case(rows=5, fill=-2.0, causal=True),
    "added-f16": Case(rows=40, fill=-1e4, adds=True, causal=True),
    "added-f32": Case(rows=5, fill=-(2.0**24), adds=True, dtype=np.float32),
    "long-values": Case(rows=5, value_depth=96, config="blockDv=32"),
    "sinks": Case(rows=3, sinks=True),
    "pages": Case(rows=2, pages=True),
    "blocks": Case(rows=70, blocks=True),
    "graph-splits": Case(rows=3, splits=3, split_length=128),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_hidden_keys_count_in_empty_rows(arch, case):
    case.check(case.compile(arch))


@pytest.mark.parametrize(("fill", "rows"), [(-1e4, 70), (-1e9, 1), (LOWEST, 1)])
def test_hidden_keys_count_in_rows_as_low_as_the_fill(arch, fill, rows):
    """Each head has another distance from the fill, so a tile holds rows of both kinds."""
    case = Case(rows=rows, fill=fill)
    own = np.float32([0, max(fill * 2, LOWEST), fill, fill + 3]).reshape(HEADS, 1, 1)
    arrays = case.data(last=(0, 40, 200), own=own)
    arrays["q"], arrays["k"] = np.round(arrays["q"]), np.round(arrays["k"])
    case.assert_close(case.run(case.compile(arch), arrays), case.expected(arrays))


@pytest.mark.parametrize("typical_rows", [1, 70])
def test_dynamic_extents(arch, typical_rows):
    case = Case(rows=typical_rows, dynamic=True)
    program = case.compile(arch)
    for rows, keys in (1, 300), (3, 17), (40, 130):
        replace(case, rows=rows, keys=keys).check(program, last=(-1, 5, keys - 1))


def test_splits_without_fixed_borders_still_share_out_each_key_once(arch):
    case = Case(rows=3, splits=3, fill=-1e3)
    arrays = case.data()
    outputs, lses = map(np.float64, case.run(case.compile(arch), arrays))
    merged, lse = softmax_times(lses.swapaxes(2, 3)[..., None, :], outputs.swapaxes(2, 3))
    expected = case.expected(arrays)
    np.testing.assert_allclose(merged[..., 0, :], expected[0], rtol=0, atol=4e-3)
    np.testing.assert_allclose(lse[..., 0], expected[1], rtol=2**-23, atol=1e-5)
    assert (lses[1, :, 1:] == -math.inf).any(), "a split that is idle in a row with keys stays idle"


@pytest.mark.parametrize("name", ["decode", "decode-unsplit", "prefill"])
def test_other_rows_keep_their_bits(arch, name):
    case = CASES[name]
    is_low = np.arange(HEADS) == 2
    arrays = case.data(last=(0, 40, 299), own=np.where(is_low, case.fill, 0).reshape(HEADS, 1, 1))
    with_fill, without = (case.run(case.compile(arch, hidden_score), arrays) for hidden_score in (True, False))
    for found, wanted in zip(with_fill, without, strict=True):
        np.testing.assert_array_equal(found[:, ~is_low], wanted[:, ~is_low])
    assert (with_fill[0][0, is_low] != without[0][0, is_low]).any()


@pytest.mark.parametrize("name", ["decode", "prefill", "blocks"])
def test_only_the_rows_that_need_hidden_keys_pay_for_them(name):
    case = replace(CASES[name], causal=True) if name == "blocks" else CASES[name]
    with_fill, without = (case.compile("gfx942", hidden_score) for hidden_score in (True, False))

    def extra_work(last):
        arrays = case.data(last)
        if case.blocks:
            arrays["blockMask"][..., 0] = arrays["present"][..., :BLOCK] = 1
        more, less = (program.emulate(*arrays.values(), sanitize=False)[1] for program in (with_fill, without))
        return more.matrix_flops - less.matrix_flops, more.bytes_read_by_argument["arg1"] - less.bytes_read_by_argument[
            "arg1"
        ]

    assert extra_work((0, 40, 7)) == (0, 0)
    one_empty, all_empty = extra_work((0, -1, 7)), extra_work((-1, -1, -1))
    assert min(one_empty) > 0
    assert [BATCH * amount for amount in one_empty] == list(all_empty)


def test_a_score_input_is_read_only_by_a_pass_that_needs_it():
    case = Case()
    program = case.compile("gfx942")

    def inputs_read(last):
        arrays = case.data(last)
        read = program.emulate(*arrays.values(), sanitize=False)[1].bytes_read_by_argument
        return {name for number, name in enumerate(arrays) if read[f"arg{number}"]} - {"q", "k", "v", "p"}

    assert inputs_read((0, 40, 7)) == {"own"}
    assert inputs_read((0, -1, 7)) == {"own", "last"}


@pytest.mark.parametrize(
    "case",
    [Case(fill=LOWEST), Case(rows=70, causal=True, fill=LOWEST), Case(rows=70, config="splits=2"), Case(dynamic=True)],
    ids=["decode", "prefill", "prefill-split", "dynamic"],
)
def test_a_fill_that_stays_in_the_score_region(arch, case):
    """Splits of unequal length must weigh unequally, though their LSEs round to the same f32."""
    case = replace(case, folded=False)
    case.check(case.compile(arch))


@pytest.mark.parametrize(
    ("fill", "rows", "dtype"), [(-1e4, 5, np.float32), (-1e6, 70, np.float16), (-1e8, 70, np.float16)]
)
def test_a_constant_that_is_added_in_the_score_region(arch, fill, rows, dtype):
    """The sum keeps few bits of an empty row's scores, and the weights follow those exactly."""
    case = Case(rows=rows, fill=fill, adds=True, folded=False, dtype=dtype)
    case.check(case.compile(arch))


PACKED = """
!rows = tensor<1x1x90x32xf16>
!last = tensor<1x1x90x1xi32>
!starts = tensor<4xi32>
func.func @f(%q: !rows, %v: !rows, %p: tensor<3xi32>, %last: !last, %starts: !starts) -> !rows {
  %inputs = builtin.unrealized_conversion_cast %last, %starts, %starts
    : !last, !starts, !starts to tuple<!last, !starts, !starts>
  %o = "rock.attention"(%q, %q, %v, %p, %inputs) ({
  ^bb0(%s: f32, %b: i32, %h: i32, %i: i32, %j: i32, %last_key: i32):
    %fill = arith.constant -1.0e9 : f32
    %kept = arith.cmpi sle, %j, %last_key : i32
    %any = arith.select %kept, %s, %fill : f32
    "rock.yield"(%s, %any) : (f32, f32) -> ()
  }) {hiddenScore = -1.0e9, extras = ["cuSeqlensQ", "cuSeqlensK"], resultSegmentSizes = array<i32: 1, 0>,
      operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 1>}
    : (!rows, !rows, !rows, tensor<3xi32>, tuple<!last, !starts, !starts>) -> !rows
  return %o : !rows
}
"""


def test_an_empty_row_of_a_packed_sequence_takes_only_its_own_keys(arch):
    """Sequences of 10, 70 and 5 rows, and then 5 rows of padding. The second has no visible key."""
    starts, last, counts = np.int32([0, 10, 80, 85]), np.int32([4, -1, 0]), [10, 70, 5, 5]
    v = np.arange(90, dtype=np.float16).repeat(32).reshape(1, 1, 90, 32)
    last_of_row = np.append(starts[:3] + last, 0).astype(np.int32).repeat(counts).reshape(1, 1, 90, 1)
    output = rockgen.compile(PACKED, arch=arch)(np.zeros_like(v), v, last, last_of_row, starts)
    np.testing.assert_array_equal(output[0, 0], np.repeat([2, 44.5, 80, 0], counts).repeat(32).reshape(90, 32))
