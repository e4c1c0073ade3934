"""What only a fresh process shows: what is imported, and what a cache from elsewhere is good for."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rockgen.torch
from rockgen.calls import kept_program

SCRIPT = """
import sys
sys.modules["torch_mlir"] = sys.modules["flydsl"] = None
import rockgen
assert "torch" not in sys.modules
import importlib.metadata, torch
if "rockgen" in importlib.metadata.entry_points(group="torch_dynamo_backends").names:
    torch.compile(abs, backend="rockgen")
    assert "rockgen.torch" in sys.modules
import rockgen.torch
assert "transformers" not in sys.modules

def renamed(a, b, c):
    future = torch.arange(b.shape[2], device=a.device) > torch.arange(a.shape[2], device=a.device)[:, None]
    return torch.matmul(a, b.mT).masked_fill(future, -torch.inf).softmax(-1) @ c

q, k, v = torch.randn(3, 2, 3, 24, 16)
torch.testing.assert_close(torch.compile(renamed, backend="rockgen")(q, k, v), renamed(q, k, v))
print(rockgen.torch.explain(renamed, q, k, v))
print(rockgen.torch.explain(lambda q, k, v: (q @ k.mT * 3).softmax(-1) @ v, q, k, v))

import transformers
assert "rockgen" in transformers.AttentionInterface() and "rockgen" in transformers.AttentionMaskInterface()
"""


def attend(q, k, v):
    hidden = torch.arange(k.shape[2], device=q.device) > torch.arange(q.shape[2], device=q.device)[:, None]
    return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def test_a_cache_filled_from_shapes_serves_a_machine_with_no_compiler(empty_cache):
    pytest.importorskip("transformers")
    kept_program.cache_clear()
    with rockgen.torch.target("gfx942"):
        torch.compile(attend, backend="rockgen")(*(torch.empty(2, 3, 24, 16, device="meta") for _ in "qkv"))
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "folded: causal" in done.stdout and done.stdout.count("stays with PyTorch") == 1
    assert "matching it needs torch-mlir" in done.stdout


def test_a_pretrained_model_generates_eagers_tokens(calls, capsys):

    hub, name = pytest.importorskip("huggingface_hub"), "HuggingFaceTB/SmolLM2-135M"
    pytest.importorskip("transformers")
    try:
        hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:  # Offline, or behind any kind of proxy.
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/generate.py"))["main"]
    assert main(["--tokens", "2", "One, two, three,"]) == 0
    assert len(calls) == 2 * 30 and "three, four," in capsys.readouterr().out


def test_the_plain_call_compiles_where_rockgen_torch_was_never_imported():
    script = """
from rockgen import attention
import torch
x = torch.ones(1, 1, 2, 16, device="meta")
assert torch.compile(lambda x: attention(x, x, x), backend="eager", fullgraph=True)(x).shape == x.shape
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
