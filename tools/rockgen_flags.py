"""The flags and the help of the rockgen command."""

from __future__ import annotations

from rockgen.frontends.flag_syntax import Flag, describe, integer, non_negative_number, number, one_of, positive_integer
from rockgen.frontends.flags import DYNAMIC_FLAGS, STATIC_FLAGS
from rockgen.tuning import SPACES

STAGES = ("tosa", "rock", "gridwise", "gpu", "llvm", "asm", "binary", "program", "report", "tiles")


def _seed(text: str) -> int | str:
    if text in ("fixed", "none"):
        return text
    if not (text.isascii() and text.isdigit() and len(text) <= 100):
        raise ValueError("a seed, fixed or none")
    return int(text)


COMPILE_FLAGS = (
    Flag(
        "arch",
        "gfx90a, gfx942, gfx950, gfx1100, gfx1201 or sm_90a; else the GPU's, FILE's or gfx942",
        str,
        "NAME",
    ),
    Flag("fut", "the function to take from FILE", str, "NAME", key="function", aliases=("func-under-test",)),
    Flag("perf_config", "a tuning configuration; rocMLIR's attn:vN: strings are taken as hints", str, "CONFIG"),
    Flag("num_cu", "plan for this many compute units", positive_integer, "N"),
    Flag("num_chiplets", "plan for this many chiplets", positive_integer, "N"),
)
OUTPUT_FLAGS = (
    Flag("emit", f"what to write: {', '.join(STAGES)}; rock by default", one_of(*STAGES), "STAGE"),
    Flag("emit-tuning-key", "write the key by which a tuning database knows each attention"),
    Flag("emit-tuning-space", f"write the configurations to try: {', '.join(SPACES)}", one_of(*SPACES), "KIND"),
    Flag("o", "the output file, stdout by default; x.hsaco implies -emit binary", str, "FILE"),
    Flag("version", "print the version"),
    Flag("help", "print this help", aliases=("h",)),
)
RUN_FLAGS = (
    Flag("pv", "run, compare with a float64 reference and print [1 1 1] per result", aliases=("pv_with_mlir",)),
    Flag("ph", "run", aliases=("host-harness",)),
    Flag("pr", "run and print the results", aliases=("print-results",)),
    Flag("pvr", "-pv, and print the reference", aliases=("print-validation-results",)),
    Flag("pi", "run and print the inputs", aliases=("print-inputs",)),
    Flag("kernel-repeats", "run N times; the results must be the same each time", positive_integer, "N"),
)
DATA_FLAGS = (
    Flag("rand", "a seed (1 by default), fixed for a repeating pattern, or none for all ones", _seed, "SEED"),
    Flag("rand_type", "float (default), or int for whole numbers in float tensors too", one_of("float", "int"), "KIND"),
    Flag("rand_min", "lower end for floats, -1 by default", number, "X"),
    Flag("rand_max", "upper end for floats, 1 by default", number, "X"),
    Flag("rand_min_int", "lower end for integers, -5 by default", integer, "N"),
    Flag("rand_max_int", "upper end for integers, not included; 5 by default", integer, "N"),
)
THRESHOLD_FLAGS = (
    Flag("RMS_threshold", "limit on the RMS error over the largest value", non_negative_number, "X", key="rms"),
    Flag("absDiff_threshold", "limit on the largest error", non_negative_number, "X", key="absolute"),
    Flag("relDiff_threshold", "limit on the largest relative error", non_negative_number, "X", key="relative"),
    Flag("atol", "with -rtol: limit each error to atol + rtol * |reference|", non_negative_number, "X"),
    Flag("rtol", "see -atol", non_negative_number, "X"),
)

# rocmlir-gen's choices of reference. There is one here, so each of them means -pv.
_VERIFIERS = one_of("cpp", "cpu", "gpu", "mlir", "mlir-strict", "clone", "none")
_OTHER_VERIFY_FLAGS = (
    Flag("pv_with_cpp", "", key="pv", aliases=("pv_with_gpu", "pv-strict", "pv-f64")),
    Flag("verifier", "", lambda text: _VERIFIERS(text) != "none", key="pv"),
)
# These steer parts of rocMLIR that rockgen lacks, and change no result.
IGNORED_FLAGS = (
    Flag("reverse_grid", ""),
    Flag("apply-bufferization-pipeline", ""),
    Flag("schedule_version", "", integer),
    Flag("print-verify-results", "", one_of("always", "failure", "summary", "off"), aliases=("p_verify",)),
    *(Flag(name, "", one_of("infer", "on", "off")) for name in ("mfma", "wmma", "dot", "atomic_add")),
)

_SECTIONS = {
    "The problem": STATIC_FLAGS,
    "Serving (the kernels of rockgen.attention, where -split_kv gives merged results)": DYNAMIC_FLAGS,
    "Compiling": COMPILE_FLAGS,
    "Output": OUTPUT_FLAGS,
    "Running (AMD kernels on the emulator, NVIDIA kernels on a GPU)": RUN_FLAGS,
    "Input data": DATA_FLAGS,
    "Thresholds for -pv (by default, what rounding in the result's type can explain)": THRESHOLD_FLAGS,
}
ALL_FLAGS = (*(flag for flags in _SECTIONS.values() for flag in flags), *_OTHER_VERIFY_FLAGS, *IGNORED_FLAGS)

_USAGE = """usage: rockgen [FILE | -] [flags]

Compiles an attention, described by flags or by the MLIR in FILE, to a GPU kernel. Flags take one dash or two.

  rockgen -seq_len_q 1 -seq_len_k 1024 -head_dim_qk 128 -head_dim_v 128 -last_valid_kv_index 700 -pv
  rockgen model.mlir -arch gfx950 -o model.hsaco
"""


def help_text() -> str:
    return _USAGE + describe(_SECTIONS)
