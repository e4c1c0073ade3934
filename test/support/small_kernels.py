"""Programs around one hand-written kernel, `add`, to test the driver and the runtimes apart from any attention."""

from dataclasses import replace

import rockgen
from rockgen.runtime.plan import Buffer, Scalar

_POINTER = "!llvm.ptr<1>"
_TARGETS = {
    "gfx942": ("rocdl.kernel", "rocdl.workitem.id.x", "rocdl.workgroup.id.x", '#rocdl.target<chip = "gfx942">'),
    "sm_90a": (
        "nvvm.kernel",
        "nvvm.read.ptx.sreg.tid.x",
        "nvvm.read.ptx.sreg.ctaid.x",
        '#nvvm.target<chip = "sm_90a", features = "+ptx80">',
    ),
}
T = "tensor<2x64xf32>"


def kernel_module(arch="gfx942", scalars=False):
    """c[row, i] = a[row, i] + b[row, i], for rows of 64. With `scalars`, a's rows have a stride and b a factor."""
    mark, thread, group, target = _TARGETS[arch]
    return f"""gpu.module @kernels [{target}] attributes {{rock.arch = "{arch}"}} {{
  llvm.func @add(%a: {_POINTER}, %b: {_POINTER}, %c: {_POINTER}{", %factor: f32, %stride: i64" * scalars})
      attributes {{gpu.kernel, {mark}}} {{
    {"" if scalars else "%factor = llvm.mlir.constant(1.0 : f32) : f32  %stride = llvm.mlir.constant(64 : i64) : i64"}
    %width = llvm.mlir.constant(64 : i64) : i64
    %thread = {thread} : i32
    %group = {group} : i32
    %i = llvm.zext %thread : i32 to i64
    %row = llvm.zext %group : i32 to i64
    %start = llvm.mul %row, %width : i64
    %at = llvm.add %start, %i : i64
    %a_start = llvm.mul %row, %stride : i64
    %a_at = llvm.add %a_start, %i : i64
    %pa = llvm.getelementptr %a[%a_at] : ({_POINTER}, i64) -> {_POINTER}, f32
    %pb = llvm.getelementptr %b[%at] : ({_POINTER}, i64) -> {_POINTER}, f32
    %pc = llvm.getelementptr %c[%at] : ({_POINTER}, i64) -> {_POINTER}, f32
    %x = llvm.load %pa : {_POINTER} -> f32
    %y = llvm.load %pb : {_POINTER} -> f32
    %scaled = llvm.fmul %y, %factor : f32
    %sum = llvm.fadd %x, %scaled : f32
    llvm.store %sum, %pc : f32, {_POINTER}
    llvm.return
  }}
}}"""


def add(result, left, right, rows=2, attributes=""):
    launch = f"kernel = @kernels::@add, grid = array<i64: {rows}, 1, 1>, block = array<i64: 64, 1, 1>{attributes}"
    launch += ", operandSegmentSizes = array<i32: 2>, resultSegmentSizes = array<i32: 1, 0, 0>"
    return f'  {result} = "rock.launch"({left}, {right}) {{{launch}}} : ({T}, {T}) -> {T}\n'


def graph(body, returned="%r", arch="gfx942", scalars=False):
    """A function of %a and %b."""
    types = ", ".join([T] * len(returned.split(",")))
    return f"""module attributes {{gpu.container_module}} {{
func.func @main(%a: {T}, %b: {T}) -> ({types}) {{
{body}  return {returned} : {types}
}}
{kernel_module(arch, scalars)}
}}"""


def two_launches(arch="gfx942"):
    """a + b + [0, 1, 2, ...], with a workspace and a constant."""
    rows = [[float(64 * row + i) for i in range(64)] for row in range(2)]
    body = f"  %ramp = arith.constant dense<{rows}> : {T}\n" + add("%w", "%a", "%b")
    return graph(body + add("%r", "%w", "%ramp", attributes=", dynamicLdsBytes = 65536, overlapsPrevious"), arch=arch)


def with_host_op(arch="gfx942"):
    """abs(a + b) + b."""
    return graph(add("%s", "%a", "%b") + f"  %m = tosa.abs %s : ({T}) -> {T}\n" + add("%r", "%m", "%b"), arch=arch)


def dynamic_program(arch="gfx942"):
    """a + factor * b, for any number of rows and any row stride of a."""
    plan = rockgen.compile(graph(add("%r", "%a", "%b"), arch=arch, scalars=True), arch=arch).plan
    (launch,) = plan.steps
    kernel = replace(launch.kernel, grid=(("ceildiv", ("*", "rows", 64), 64), 1, 1))
    shape = ("rows", 64)
    return rockgen.Program(
        replace(
            plan,
            buffers=(Buffer("a", shape, "f32", ("pitch", 1)), Buffer("b", shape, "f32"), Buffer("c", shape, "f32")),
            scalars=(Scalar("rows", "i32"), Scalar("pitch", "i64"), Scalar("factor", "f32")),
            steps=(replace(launch, kernel=kernel, scalars=(("f32", "factor"), ("i64", "pitch"))),),
        )
    )
