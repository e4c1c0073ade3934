"""The flags and the help of rockgen-tune."""

from __future__ import annotations

from rockgen.frontends.flag_syntax import Flag, describe, number, one_of, positive_integer
from rockgen.frontends.flags import STATIC_FLAGS
from rockgen.tools.console import COMPILE_FLAGS
from rockgen.tuning import SPACES

DEFAULT_TIMEOUT = 120


def _seconds(text: str) -> float:
    if number(text) <= 0:
        raise ValueError("a positive number of seconds")
    return float(text)


_TUNING_FLAGS = (
    Flag("space", f"{', '.join(SPACES)}; quick by default", one_of(*SPACES), "KIND", aliases=("tuning-space",)),
    Flag("db", "the database; by default the one that compiling reads", str, "FILE", aliases=("o", "output")),
    Flag("budget", "stop after this long, and keep the best so far", _seconds, "SECONDS"),
    Flag("timeout", f"give up on a candidate after this long, {DEFAULT_TIMEOUT} by default", _seconds, "SECONDS"),
    Flag("jobs", "compile this many at once; one per core by default", positive_integer, "N", aliases=("j",)),
    Flag("retune", "start again, even where the database has a row"),
    Flag("estimate", "rank by counts, even where there is a GPU"),
    Flag("compile-only", "fill the cache (ROCKGEN_CACHE_DIR) for a machine with a GPU and no compiler"),
    Flag("version", "print the version"),
    Flag("help", "print this help", aliases=("h",)),
)
_SECTIONS = {
    "Tuning": _TUNING_FLAGS,
    "The chip, and the function of a graph": tuple(flag for flag in COMPILE_FLAGS if flag.key != "perf_config"),
    "One problem, in place of a file": STATIC_FLAGS,
}
ALL_FLAGS = tuple(flag for flags in _SECTIONS.values() for flag in flags)

_USAGE = """usage: rockgen-tune [LIST | GRAPH.mlir | -]... [flags]

Checks each candidate configuration, and keeps the best in the tuning database, which rockgen then compiles with.
On a GPU the best is the fastest. Without one, AMD's kernels are ranked by counts and their rows marked as estimates.
A LIST has one problem's flags a line. Run a command again to resume it.

  rockgen-tune -t bf16 -transK -g 8 -num_heads_q 32 -seq_len_q 1 -seq_len_k 8192 -head_dim_qk 128 -head_dim_v 128
  rockgen-tune problems.txt --space full --budget 600
"""


def help_text() -> str:
    return _USAGE + describe(_SECTIONS)
