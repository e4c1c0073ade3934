"""The plain fused kernels, against upstream MLIR's lowering of the same graphs."""

import re

import numpy as np
import pytest

import rockgen
from rockgen import driver
from support import fused_work
from support.fused_work import integers, rms_norm, rotated
from support.matching import check_values
from support.tosa_text import DTYPES, Dynamic, Inputs

FP8 = ["f8E4M3FN", "f8E4M3FNUZ", "f8E5M2"]


def compiled(build, arch="gfx942", f=None):
    f = f or Inputs()
    text = f.text(*build(f))
    program = rockgen.compile(text, arch=arch)
    assert program.report["host_ops"] == []
    return text, f.inputs, program


def checked(build, arch="gfx942"):
    text, inputs, program = compiled(build, arch)
    check_values(text, inputs, program=program)
    return program


@pytest.mark.parametrize("build", fused_work.ONE_KERNEL)
def test_one_kernel(build, chip):
    assert len(checked(build, chip).kernels) == 1


def test_reductions_over_other_rows_need_another_kernel():
    def build(f):
        x = f.data(6, 5, 70)
        return [(x > -0.98).reduce("all").reduce("any", 0), x.reduce("min", 0) - x.reduce("product", 1)]

    assert len(checked(build).kernels) == 4


@pytest.mark.parametrize(("shape", "axis"), [((2, 33001), 1), ((1100, 32), 0)])
def test_a_few_long_rows_are_shared_among_workgroups(shape, axis):
    program = checked(lambda f: [(f.data(*shape) + 1).reduce("sum", axis) * f.data(1)])
    assert [kernel.grid[0] >= 4 for kernel in program.kernels] == [True, False]


def test_lines_of_any_length_get_wide_accesses():
    def build(f):
        return [f.data(f.length("B"), f.length("S"), dtype="f16") * f.data(f.length("S"), dtype="f16")]

    program = compiled(build, f=Dynamic())[2]
    assert "global_store_dwordx4" in program.kernels[0].assembly
    for sizes in ({"B": 1, "S": 3}, {"B": 2, "S": 4}, {"B": 7, "S": 293}):
        f = Dynamic(at=sizes)
        check_values(f.text(*build(f)), f.inputs, program=program)


@pytest.mark.parametrize("name", ["gated", "rope", "transposed", "norm", "softmax_down_columns", "replaced_slice"])
def test_accesses_have_16_bytes(name):
    (kernel,) = compiled(getattr(fused_work, name))[2].kernels
    assert set(re.findall(r"global_(?:load|store)_(\w+)", kernel.assembly)) == {"dwordx4"}


def test_what_two_kernels_use_is_computed_once():
    def build(f):
        shared = f.data(4, 8).map("tanh")
        return [shared + 1, shared.mT * 2]

    assert len(checked(build).kernels) == 3
    assert driver.emit(compiled(build)[0], "rock").count("math.tanh") == 1


def test_a_signature_may_promise_less_alignment():
    f = Dynamic()
    text = f.text(f.data(f.length("S"), 8) * 2).replace(
        '{rock.shape = ["S", 8]}, %S', '{rock.shape = ["S", 8], rock.alignment = 4}, %S'
    )
    assert set(re.findall(r"ld\.global\S*", rockgen.compile(text, arch="sm_90a").kernels[0].assembly)) == {
        "ld.global.b32"
    }


def test_tensors_of_one_element_and_of_no_axes():
    def build(f):
        number = f.data()
        return [number.map("exp"), f.data(1, 1).reduce("sum") * number, f.data(5).argmax(0), f.data(3, 1).argmax(1)]

    checked(build)


def test_no_kernel_is_made_for_what_another_computes():
    def build(f):
        early, shared = f.data(4, 8).map("erf"), f.data(4, 8).map("tanh")
        return [(early + shared) * 2, shared]

    assert len(checked(build).kernels) == 2


def test_a_mask_erases_the_scores_of_a_16_bit_softmax():
    checked(lambda f: [(f.data(2, 8, dtype="f16") * 4 + f.argument([[0], [-60000]], "f16")).softmax()])


def test_nans_and_infinities_in_reductions():
    x = np.float32([[1, np.nan, 3, np.nan], [-np.inf] * 4, [np.nan] * 4, [2, np.inf, np.inf, 0]])

    def build(f):
        value, ignoring = f.argument(x, "f32"), "axis = 1 : i32, nan_mode = #tosa.nan_mode<IGNORE>"
        numbers = f.op("tosa.reduce_max", [value], (4, 1), "f32", ignoring)
        return [value.reduce("max"), numbers, value.argmax(1), f.op("tosa.argmax", [value], (4,), "i32", ignoring)]

    wanted = [x.max(1), np.fmax.reduce(x, 1), [1, 0, 0, 1], [2, 0, 0, 1]]
    for found, values in zip(compiled(build)[2](x), wanted, strict=True):
        np.testing.assert_array_equal(found.ravel(), values)


def test_casts_between_all_types():
    types = ["i1", "i8", "i16", "i32", "i64", "f16", "bf16", "f32"]

    def build(f):
        sources = [f.argument(np.round(f.random.uniform(-100, 100, 4)) / 2 * [0, 1, 1, 1], name) for name in types]
        return [sources[0].cast(name).concat(*(x.cast(name) for x in sources[1:])) for name in types]

    checked(build)


@pytest.mark.parametrize("name", FP8)
def test_fp8_is_widened_moved_and_rounded_exactly(name, arch):
    every = np.arange(256, dtype=np.uint8).view(DTYPES[name])
    finite = np.sort(every.astype(np.float32)[np.isfinite(every.astype(np.float32))])
    values = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, finite[1:] * 0.99, [np.nan]], dtype=np.float32)

    def build(f):
        x = f.argument(every, name)
        return [x.cast("f32"), x.reverse(0), f.argument(values, "f32").cast(name), f.const(every, name).concat(x)]

    _, inputs, program = compiled(build, arch)
    wide, moved, narrow, joined = program(*inputs)
    np.testing.assert_array_equal(wide, every.astype(np.float32))
    assert moved.tobytes() == every[::-1].tobytes()
    np.testing.assert_array_equal(narrow.astype(np.float32), values.astype(every.dtype).astype(np.float32))
    np.testing.assert_array_equal(joined.astype(np.float32), np.tile(wide, 2))


def test_a_cast_to_16_bits_rounds():
    x = np.float32([1.001, 3.14159, 1000.3, -77.7])

    def build(f):
        sums = f.argument(np.outer(x, [0.5, 0.5]), "f32").reduce("sum")
        return [(sums - sums.cast("bf16").cast("f32")).pad(0, 1, 0, 0)]

    _, inputs, program = compiled(build)
    np.testing.assert_array_equal(program(*inputs)[:4, 0], x - x.astype(DTYPES["bf16"]).astype(np.float32))


def test_the_ops_of_quantised_integers():
    def build(f):
        x, byte = integers(f, -9999, 9999, 3, 4), integers(f, -128, 128, 3, 4, dtype="i8")
        scales = [f.const([2**30, 1234567890, 2**30 + 77, 2**31 - 1], "i32"), f.const([36, 37, 31, 38], "i8")]
        options = "scale32 = true, per_channel = true, input_unsigned = false, output_unsigned = false"
        zeros = [f.const([0], "i32"), f.const([-5], "i8")]
        return [
            f.op("tosa.mul", [x, x, f.const([5], "i8")], x.shape, "i32"),
            x.map("arithmetic_right_shift", integers(f, 0, 9, 3, 4), attributes="round = true"),
            f.op("tosa.negate", [byte, f.const([-100], "i8"), f.const([7], "i8")], x.shape, "i8"),
            f.op("tosa.table", [byte, integers(f, -128, 128, 256, dtype="i8")], x.shape, "i8"),
            f.op("tosa.table", [x.cast("i16"), integers(f, -9999, 9999, 513, dtype="i16")], x.shape, "i32"),
            f.op(
                "tosa.rescale",
                [x, *scales, *zeros],
                x.shape,
                "i8",
                f"{options}, rounding_mode = #tosa.rounding_mode<SINGLE_ROUND>",
            ),
        ]

    checked(build)


def with_dynamic_sizes(f):
    batch, rows, past = f.length("B"), f.length("S"), f.length("P")
    x = rms_norm(f.data(batch, rows, 64), f.data(64)) + f.data(9, 64).take(f.integers([3, 8, 0, 5], batch, rows))
    keys = f.data(batch, past, 64).concat(rotated(x, f.data(rows, 64), f.data(rows, 64)), axis=1)
    cache = f.data(batch, past, 64).scatter(f.integers([1], batch, 1), x.reduce("max", 1))
    return [keys.mT.softmax().reverse(2), x.pad(0, 0, 1, 2, 0, 0), keys.argmax(1), cache]


@pytest.mark.parametrize("described", [True, False])
def test_dynamic_sizes(described):
    program = compiled(with_dynamic_sizes, f=Dynamic(described))[2]
    for sizes in ({"B": 2, "S": 3, "P": 5}, {"B": 1, "S": 1, "P": 300})[described:][:1]:
        f = Dynamic(at=sizes)
        check_values(f.text(*with_dynamic_sizes(f)), f.inputs, program=program)


@pytest.mark.parametrize("build", fused_work.UPDATES)
def test_an_update_is_in_place_where_the_caller_gives_the_same_buffer(build):
    _, inputs, program = compiled(build)
    cache = inputs[[array.ndim for array in inputs].index(3)]
    before, wanted = cache.copy(), program(*inputs)
    np.testing.assert_array_equal(cache, before)
    assert program(*inputs, out=cache) is cache and (cache != before).any()
    np.testing.assert_array_equal(cache, wanted)


def test_an_update_waits_for_those_who_read_the_old_contents():
    def build(f):
        cache = f.data(1, 4, 8)
        return [cache.scatter(f.argument([[2]], "i32"), f.data(1, 1, 8)), cache.reduce("sum", 1)]

    _, inputs, program = compiled(build)
    wanted = program(*inputs)
    np.testing.assert_array_equal(program(*inputs, out=[inputs[0], np.empty_like(wanted[1])])[1], wanted[1])


def test_an_update_is_not_in_place_while_the_old_contents_are_needed():
    def build(f):
        cache, slot = f.data(1, 4, 8), f.argument([[2]], "i32")
        updated, doubled = cache.scatter(slot, f.data(1, 1, 8)), cache * 2
        return [updated, updated - cache + doubled.scatter(slot, doubled.slice(1, 0, 1)) * doubled]

    text, inputs, program = compiled(build)
    check_values(text, inputs, program=program)
    with pytest.raises(rockgen.RockgenError, match="overlaps arg0"):
        program(*inputs, out=[inputs[0], np.empty_like(inputs[0])])


def test_a_row_with_no_elements_reads_nothing():
    f = Dynamic()
    x = f.data(8, f.length("n", high=999))
    text = f.text(x.reduce("sum") + 1, x.softmax()).replace("rock.range = [1,", "rock.range = [0,")
    program = rockgen.compile(text, arch="gfx942")
    for count in (0, 5):
        sums, weights = program(np.ones((8, count), np.float32))
        assert (sums == count + 1).all()
        np.testing.assert_allclose(weights * count, np.ones((8, count)), rtol=1e-6)


def test_indices_outside_reach_no_other_memory():
    def build(f):
        table, slots = f.data(1, 4, 8), f.argument([[-1, 4, 2**30, 1]], "i32")
        return [table.scatter(slots, f.data(1, 4, 8)), table.reshape(4, 8).take(slots)]

    _, (table, slots, new), program = compiled(build)
    updated, taken = program(table, slots, new)
    np.testing.assert_array_equal(updated[0], [table[0, 0], new[0, 3], *table[0, 2:]])
    np.testing.assert_array_equal(taken[0], table[0, [0, 3, 3, 1]])
