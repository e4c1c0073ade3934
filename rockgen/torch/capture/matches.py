"""The cache of what the matcher made of each subgraph. A hit needs no MLIR."""

from __future__ import annotations

import hashlib
from functools import cache as memoised
from pathlib import Path
from typing import Any

from rockgen import cache
from rockgen.runtime.plan import Plan
from rockgen.torch.fallback import Declined


def match_of(text: str, is_linear: bool) -> dict[str, Any]:
    """What spec_reader returns for this TOSA."""
    key = cache.key(b"subgraph " + text.encode(), {"capture": _reader_digest(), "linear": is_linear})
    if (entry := cache.fetch(key)) is None:
        # A match is stored as the report of an empty program, and so shares the cache's checks and its limit.
        entry = Plan("match", "", (), (), (), (), report=_match(text, is_linear))
        cache.store(key, entry)
    if "declined" in entry.report:
        raise Declined(entry.report["declined"])
    return entry.report


def _match(text: str, is_linear: bool) -> dict[str, Any]:
    try:
        from rockgen.torch.capture.spec_reader import match, match_linear
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch_mlir":
            raise
        raise Declined(f"it is not in the cache ({cache.directory()}), and matching it needs torch-mlir") from None
    try:
        return match_linear(text) if is_linear else match(text)
    except Declined as refusal:
        return {"declined": str(refusal)}


@memoised
def _reader_digest() -> str:
    source = Path(__file__).with_name("spec_reader.py").read_bytes()
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()
