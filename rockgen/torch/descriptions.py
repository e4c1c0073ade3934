"""The string that tells the ops `spec` and `flex` which attention they compute, and the calls that it stands for."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from rockgen import calls
from rockgen.core.json_form import from_data, to_data
from rockgen.core.spec import Formulas
from rockgen.frontends.backward_call import backward_call
from rockgen.frontends.call import Call
from rockgen.frontends.keywords import attention_call
from rockgen.runtime.readers import read_array


def description(names: Sequence[str], options: Mapping[str, Any], formulas: Formulas) -> str:
    """`names` are the keywords of the op's tensors after q, k and v, and then of its numbers."""
    return json.dumps([list(names), options, to_data(formulas)], separators=(",", ":"))


@lru_cache(1024)
def read_description(text: str) -> tuple[list[str], dict[str, Any], Formulas]:
    names, options, formulas = json.loads(text)
    return names, options, from_data(formulas)


@calls.launching
def described_attention(q: Any, k: Any, v: Any, *, description: str, **given: Any) -> Call:
    _, options, formulas = read_description(description)
    return attention_call({"q": q, "k": k, "v": v, **options, **given}, read_array, formulas)


@calls.launching
def described_backward(d_out: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, **given: Any) -> Call:
    _, options, formulas = read_description(given.pop("description"))
    arrays = {"d_out": d_out, "q": q, "k": k, "v": v, "out": out, "lse": lse}
    return backward_call(arrays | options | given, read_array, formulas)
