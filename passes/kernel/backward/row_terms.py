"""The kernel that runs first, and leaves the two numbers that the main loops need of each row."""

from __future__ import annotations

from dataclasses import dataclass

from rockgen.core.views import View


@dataclass(frozen=True)
class RowTerms:
    """Both are [B,Hq,Sq] in f32, indexed as the LSE is, in the workspace. Neighbouring rows are neighbours."""

    lse: View  # +inf for a row that sees no key, so that its weights come out as 0.
    delta: View  # sum(dO * O) - dLSE, or 0 for a row that sees no key.
