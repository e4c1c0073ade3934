"""Code written for FlashAttention, on rockgen's kernels: a prompt, and then a decode step on the cache."""

import torch

from rockgen.flash_attn import flash_attn_func, flash_attn_with_kvcache  # Was: from flash_attn import ...

like = {"dtype": torch.float16, "device": "cuda" if torch.cuda.is_available() else "cpu"}
q, k, v = (torch.randn(1, 9, heads, 32, **like) for heads in (4, 2, 2))  # [batch, tokens, heads, head dim]
k_cache, v_cache = torch.zeros(2, 1, 16, 2, 32, **like)

steps = [
    flash_attn_with_kvcache(q[:, s], k_cache, v_cache, k[:, s], v[:, s], cache_seqlens=s.start, causal=True)
    for s in (slice(0, 8), slice(8, 9))
]
torch.testing.assert_close(torch.cat(steps, 1), flash_attn_func(q, k, v, causal=True), atol=2e-3, rtol=2e-3)
print("the two steps match one call over all 9 tokens")
