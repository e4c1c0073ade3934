"""Functions in the migraphx dialect, for tests."""

import numpy as np

_NAMES = {"f": "f", "i": "si", "u": "ui"}


def shaped(array, strides=None):
    """The type of an array, which is row-major unless it has `strides`."""
    array = np.asarray(array)
    strides = strides or [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
    special = {"bfloat16": "bf16", "float8_e4m3fn": "f8E4M3FN"}.get(array.dtype.name)
    element = special or f"{_NAMES[array.dtype.kind]}{8 * array.itemsize}"
    return f"<{'x'.join([*map(str, array.shape), element])}{', ' * bool(strides)}{'x'.join(map(str, strides))}>"


def function(argument_types, lines, results):
    """The arguments are %a0, %a1 and so on. `results` has the type of each returned value."""
    arguments = ", ".join(f"%a{at}: !migraphx.shaped{type_}" for at, type_ in enumerate(argument_types))
    types = ", ".join(f"!migraphx.shaped{type_}" for type_ in results.values())
    body = "".join(f"  {line}\n" for line in lines)
    return f"func.func @f({arguments}) -> ({types}) {{\n{body}  return {', '.join(results)} : {types}\n}}\n"


# Two sequences of four heads decode from one KV head each. Q is a slice of packed heads, and K is stored by column.
DECODE = """module attributes {mhal.arch = "gfx90a:sramecc+:xnack-"} {
  func.func private @decode(%qkv: !migraphx.shaped<2x6x1x16xf16, 96x16x16x1> {mhal.read_access},
      %k: !migraphx.shaped<2x4x16x12xf16, 192x0x1x16>, %v: !migraphx.shaped<2x1x12x16xf16, 192x192x16x1>,
      %last: !migraphx.shaped<2x1xsi32, 1x1>)
      -> (!migraphx.shaped<2x4x1x16xf16, 16x32x16x1> {mhal.write_access})
      attributes {kernel = "mixr", num_cu = 0 : i64} {
    %keys = migraphx.literal(dense<[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]> : tensor<12xsi32>) : <12xsi32, 1>
    %low = migraphx.literal (dense<0xFC00> : tensor<1xf16>) : <1xf16, 0> // -inf
    %scale = migraphx.literal(dense<2.500000e-01> : tensor<1xf16>) : <1xf16, 1>
    %q = migraphx.slice %qkv {axes = [1], ends = [4], starts = [0]}
      : <2x6x1x16xf16, 96x16x16x1> -> <2x4x1x16xf16, 96x16x16x1>
    %0 = migraphx.dot %q, %k: <2x4x1x16xf16, 96x16x16x1>, <2x4x16x12xf16, 192x0x1x16> -> <2x4x1x12xf16, 48x12x12x1>
    %1 = migraphx.mul %0, %scale : <2x4x1x12xf16, 48x12x12x1>, <1xf16, 1> -> <2x4x1x12xf16, 48x12x12x1>
    %2 = migraphx.broadcast %last {axis = 0 : i64, out_lens = [2, 4, 1, 12]}
      : <2x1xsi32, 1x1> -> <2x4x1x12xsi32, 1x0x0x0>
    %3 = migraphx.greater %keys, %2 : <12xsi32, 1>, <2x4x1x12xsi32, 1x0x0x0> -> <2x4x1x12xsi32, 48x12x12x1>
    %4 = migraphx.convert %3 {target_type = 0 : i64} : <2x4x1x12xsi32, 48x12x12x1> to <2x4x1x12xsi8, 48x12x12x1>
    %5 = migraphx.multibroadcast %low {out_dyn_dims = [], out_lens = [2, 4, 1, 12]}
      : <1xf16, 0> -> <2x4x1x12xf16, 0x0x0x0>
    %6 = migraphx.where %4, %5, %1
      : <2x4x1x12xsi8, 48x12x12x1>, <2x4x1x12xf16, 0x0x0x0>, <2x4x1x12xf16, 48x12x12x1> -> <2x4x1x12xf16, 48x12x12x1>
    %7 = migraphx.softmax %6{axis = 3 : i64} : <2x4x1x12xf16, 48x12x12x1> -> <2x4x1x12xf16, 48x12x12x1> loc("a":1:2)
    %8 = migraphx.dot %7, %v {perf_config = "rock:v1:blockN=16"}
      : <2x4x1x12xf16, 48x12x12x1>, <2x1x12x16xf16, 192x192x16x1> -> <2x4x1x16xf16, 64x16x16x1>
    return %8 : !migraphx.shaped<2x4x1x16xf16, 64x16x16x1>
  }
}
"""
