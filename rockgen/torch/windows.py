"""FlashAttention's windows, which reach both ways from the bottom-right diagonal, as rockgen.attention's masks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

# Stands for a side with no end. A length in its place would compile a kernel for each length.
_FAR = 2**30


def window_masks(left: int, right: int, q: Any, k: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The masks to add to a call with these `options`. A negative side has no end, and a right side of 0 is causal."""
    if left < 0 and right < 0:
        return {}
    if right == 0:
        return {"causal": "bottom_right", "causal_look_back": None if left < 0 else left}
    right = _FAR if right < 0 else min(right, _FAR)
    row_starts, key_starts, last = (options.get(n) for n in ("cu_seqlens_q", "cu_seqlens_k", "last_valid_kv_index"))
    rows = q.shape[2] if row_starts is None else row_starts.diff()
    keys = key_starts.diff() if key_starts is not None else k.shape[2] if last is None else last + 1
    if options.get("block_table") is not None and last is None:
        keys = keys * options["block_table"].shape[1]
    if options.get("alibi_slopes") is None:
        return {"prefix_offset": keys - rows + right, "causal_look_back": None if left < 0 else left + right}

    # ALiBi measures from the causal diagonal, so that cannot be moved to the window's end.
    if row_starts is None:
        diagonals = torch.arange(rows, device=q.device) + (keys if last is None else keys[:, None]) - rows
    else:
        places = torch.arange(q.shape[-2 if q.dim() == 4 else 0], device=q.device)
        sequences = torch.searchsorted(row_starts[1:-1].contiguous(), places, right=True)
        diagonals = places + ((keys if key_starts is None else key_starts[1:]) - row_starts[1:])[sequences]
    return {"key_ranges": torch.stack([diagonals - (_FAR if left < 0 else left), diagonals + right], -1)}
