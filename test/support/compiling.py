"""torch.compile with our backend, keeping the graphs as it leaves them."""

from unittest import mock

import pytest
import torch

import rockgen.torch  # noqa: F401
from rockgen.torch.capture import planning
from rockgen.torch.capture.graph_nodes import name_of, value_of


class Backend:
    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        with mock.patch.object(planning, "plan_graph", wraps=planning.plan_graph) as planned:
            compiled = torch._dynamo.lookup_backend("rockgen")(module, inputs)
        self.graphs.append([(name_of(node), value_of(node)) for node in planned.call_args.args[0].graph.nodes])
        return compiled

    @property
    def left_to_torch(self):
        """The attention that PyTorch still computes. A router's softmax over its experts has two axes."""
        names = ("_softmax", "_safe_softmax", "exp", "elu", "scaled_dot_product_attention")
        return [name for graph in self.graphs for name, value in graph if name in names and value.dim() > 2]


def with_full(*values):
    """Parameters that run only with --full."""
    return [pytest.param(*(value if isinstance(value, tuple) else [value]), marks=pytest.mark.full) for value in values]


def qkv(rows=5, keys=21, batch=2, heads=4, kv_heads=4, device="cpu"):
    return [
        torch.randn(batch, n, length, 16).to(device)
        for n, length in ((heads, rows), (kv_heads, keys), (kv_heads, keys))
    ]


def check(function, *inputs, dynamic=None, tolerance=2e-5):
    backend = Backend()
    found = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*inputs)
    torch.testing.assert_close(found, function(*inputs), atol=tolerance, rtol=tolerance)
    return backend


def positions(q, k):
    return torch.arange(q.shape[2], device=q.device)[:, None] + (k.shape[2] - q.shape[2]), torch.arange(
        k.shape[2], device=q.device
    )
