"""rockgen in PyTorch. Importing this registers the ops, the torch.compile backend and the Transformers attention."""

from rockgen.torch import registration
from rockgen.torch.backend import explain
from rockgen.torch.custom_ops import append_kv, attention, attention_backward, linear_attention, merge_attention
from rockgen.torch.findings import Finding, Findings
from rockgen.torch.flex import flex_attention, rewrite_flex_attention
from rockgen.torch.sdpa import scaled_dot_product_attention
from rockgen.torch.targeting import target

__all__ = [
    "Finding",
    "Findings",
    "append_kv",
    "attention",
    "attention_backward",
    "explain",
    "flex_attention",
    "linear_attention",
    "merge_attention",
    "rewrite_flex_attention",
    "scaled_dot_product_attention",
    "target",
]

registration.register_backend()
registration.register_with_dtensors()
registration.register_with_transformers()
