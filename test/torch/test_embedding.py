"""The passes in a context and a pass manager that are not ours."""

import runpy
import struct
from pathlib import Path

import numpy as np
import pytest
from torch_mlir import ir
from torch_mlir.passmanager import PassManager

import rockgen
import rockgen.driver
from rockgen import embedding, emulator
from rockgen.runtime.host_arrays import aligned_empty

OTHERS = """
func.func @dynamic(%x: tensor<?xf32>, %unused: i1) -> tensor<?xf32> {
  %dead = tosa.abs %x : (tensor<?xf32>) -> tensor<?xf32>
  %y = "other.op"(%x) {note = "kept"} : (tensor<?xf32>) -> tensor<?xf32>
  return %y : tensor<?xf32>
}
func.func private @declared(i32)
gpu.module @theirs {
  gpu.func @kernel() kernel { gpu.return }
}
"""


def lowered(arch, copies=1, **sizes):
    """No context is entered, as in a library that is handed one."""
    problem = rockgen.Problem(
        **{"seq_len_q": 3, "seq_len_k": 9, "head_dim_qk": 32, "head_dim_v": 32} | sizes, trans_k=True
    )
    context = ir.Context()
    context.allow_unregistered_dialects = True
    function = "\n".join(rockgen.driver.emit(problem, "tosa").strip().splitlines()[1:-1])
    functions = "\n".join(function.replace("@rock_attention", f"@layer{number}") for number in range(copies))
    module = ir.Module.parse(OTHERS + functions, context)
    before = [str(op) for op in list(module.body.operations)[:3]]
    manager = PassManager("builtin.module", context)
    embedding.add_passes(manager, context, arch=arch)
    manager.run(module.operation)
    assert set(before) <= {str(op) for op in module.body.operations}
    return module


def test_the_kernels_run_from_their_launch_data_alone():
    module = lowered("gfx942", copies=2, causal=True)
    text, launches = str(module), embedding.launches(module)
    assert str(module) == text and len({launch.kernel.name for launch in launches}) == 2
    launch, memory = launches[1], emulator.Memory()
    assert launch.kernel.binary.startswith(b"\x7fELF")
    arrays = [aligned_empty(tuple(value.type.shape), "f16") for value in (*launch.inputs, *launch.outputs)]
    for number, array in enumerate(arrays):
        array[...] = 0
        memory.map_range(str(number), array.ctypes.data, array.nbytes, number >= len(launch.inputs))
    arrays[2].reshape(9, 32)[:] = np.arange(9)[:, None]
    kernel, pointers = launch.kernel, struct.pack(f"{len(arrays)}Q", *(array.ctypes.data for array in arrays))
    emulator.decode(kernel.assembly, kernel.name).launch(
        memory, pointers, kernel.grid, kernel.block, dynamic_lds=launch.dynamic_lds_bytes
    )
    assert arrays[-1].reshape(3, 32)[:, 0].tolist() == [0, 0.5, 1]


def test_hopper_gets_its_tensor_maps():
    (launch,) = embedding.launches(
        lowered("sm_90a", seq_len_q=1024, seq_len_k=1024, head_dim_qk=64, head_dim_v=64, g=64)
    )
    assert b".target sm_90a" in launch.kernel.binary and launch.dynamic_lds_bytes > 0
    assert {1, 2} <= {item.buffer for item in launch.tensor_maps}


def test_a_manager_for_functions_is_refused():
    context = ir.Context()
    with pytest.raises(rockgen.RockgenError, match=r"must run on builtin\.module"):
        embedding.add_passes(PassManager("func.func", context), context)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/own_pipeline.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("main: grid")
