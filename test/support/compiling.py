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
