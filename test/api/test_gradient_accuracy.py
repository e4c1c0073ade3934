"""Both passes through the API, against float64 autograd and beside PyTorch's own error in the same type."""

import numpy as np
import pytest

import rockgen
from rockgen.frontends.flags import parse_problem
from rockgen.runtime.binding import bind
from rockgen.runtime.host_arrays import to_torch
from rockgen.verify.backward_data import backward_inputs
from rockgen.verify.data import DataOptions, logical
from rockgen.verify.harness import require_same_results, run_problem
from support import gpu

torch = pytest.importorskip("torch")
from support.autograd import autograd  # noqa: E402

SIZES = "-backward -transK -scale 0.125 -num_heads_q 4 -num_heads_kv 2 -seq_len_q 150 -seq_len_k 170"
DIMS = "-head_dim_qk 64 -head_dim_v 64"
CASES = {
    "window-sinks-dropout": "-t bf16 -bottom_right -causal_look_back 70 -sinks -dropout 0.2 -d_lse -gradients_of sinks",
    "packed-cap-bias": "-t f16 -cu_seqlens 0,1,1,70,150 -seq_len_k 150 -causal -softcap 5 -bias_broadcast batch"
    " -gradients_of bias",
    "padding-alibi": "-t bf16 -g 2 -first_valid_kv_index 33,0 -last_valid_kv_index 169,100 -bottom_right -alibi"
    " -gradients_of alibi_slopes -deterministic",
    "cache-window-bias": "-t f16 -last_valid_kv_index 160 -sliding_window_look_back 90 -bias_broadcast row -sinks"
    " -gradients_of sinks,bias -dropout 0.1",
    "prefix-d256": "-t bf16 -head_dim_qk 256 -head_dim_v 256 -num_heads_kv 1 -prefix_offset -20 -softcap 30 -d_lse",
    "blocks-d192": "-t f16 -head_dim_qk 192 -head_dim_v 128 -block_density 0.5 -block_size 32 -causal -alibi -d_lse",
    "ranges-bias": "-t bf16 -key_ranges -with-attn-bias -gradients_of bias -softcap 5 -dropout 0.5 -deterministic",
    "mask-odd-dims": "-t f16 -head_dim_qk 33 -head_dim_v 20 -bias_type bool -block_density 0.5 -block_lists"
    " -block_size 48 -sinks -gradients_of sinks -transQ -transV",
    "packed-f32": "-t f32 -cu_seqlens_q 0,100,150 -cu_seqlens_k 0,60,170 -bottom_right -key_ranges -sinks -d_lse"
    " -dropout 0.1 -bias_broadcast head -gradients_of bias,sinks",
}


def first_by_default(first, *others):
    return [first, *(pytest.param(other, marks=pytest.mark.full) for other in others)]


def arrays_of(problem, **options):
    inputs = backward_inputs(problem, DataOptions(**options))
    return logical(problem, dict(zip((array.name for array in problem.call.inputs), inputs, strict=True)))


def both_passes(problem, arrays, arch):
    inputs = {name: array for name, array in arrays.items() if name not in ("out", "lse", "d_out", "d_lse")}
    options = {name: value for name, value in problem.options.items() if name not in ("gradients_of", "deterministic")}
    out, lse = rockgen.attention(**inputs | options, return_lse=True, arch=arch)
    return rockgen.attention_backward(**arrays | problem.options | {"out": out, "lse": lse}, arch=arch)


def eager(problem, arrays):
    return autograd(problem, arrays, getattr(torch, arrays["q"].dtype.name))


def fused(problem, arrays):
    """PyTorch's own kernel, which keeps its scores in f32 and so errs less."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    *leaves, d_out = (to_torch(arrays[name]).to(device).requires_grad_() for name in ("q", "k", "v", "d_out"))
    options = {"is_causal": problem.causal, "scale": problem.scale, "enable_gqa": True}
    output = torch.nn.functional.scaled_dot_product_attention(*leaves, **options)
    return [gradient.double().cpu().numpy() for gradient in torch.autograd.grad(output, leaves, d_out)]


def require_accuracy(problem, *draws, arch, pytorch=eager, ours=both_passes):
    """The errors of all draws of the arrays count together."""
    names = ["q", "k", "v", *(problem.gradients_of or ())]
    squares = np.zeros((len(names), 2))
    for arrays in draws:
        results = ours(problem, arrays, arch), pytorch(problem, arrays), autograd(problem, arrays)
        for total, *both, exact in zip(squares, *results, strict=True):
            total += [np.sum((own.astype(np.float64) - exact) ** 2) for own in both]
    ratios = dict(zip(names, np.sqrt(squares[:, 0] / squares[:, 1]).tolist(), strict=True))
    print(arch, {name: round(ratio, 2) for name, ratio in ratios.items()})
    assert all(ratio <= 2 for ratio in ratios.values()), str(ratios)


@pytest.mark.parametrize("case", first_by_default(*CASES))
def test_each_gradient_errs_at_most_twice_as_much_as_pytorch(case, chip):
    problem = parse_problem(f"{SIZES} {DIMS} {CASES[case]}")
    require_accuracy(problem, arrays_of(problem), arch=chip)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["-t f16", "-t bf16 -head_dim_qk 128 -head_dim_v 128 -causal", "-t f32 -causal"])
def test_and_as_its_fused_kernel(flags, chip):
    problem = parse_problem(f"{SIZES} {DIMS} {flags}")
    require_accuracy(problem, arrays_of(problem), arch=chip, pytorch=fused)


@pytest.mark.full
@pytest.mark.parametrize("size", [2**-10, 2**10])
def test_f16_takes_the_gradient_of_a_mean_and_of_a_scaled_loss(size, chip):
    problem = parse_problem(f"{SIZES} {DIMS} -t f16")
    arrays = arrays_of(problem)
    # gfx90a reads a denormal as zero.
    arrays["d_out"][...] = (arrays["d_out"] + np.sign(arrays["d_out"])) * size
    require_accuracy(problem, arrays, arch=chip)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**-16, 2**-10, 2**11])
def test_unscaled_f16_score_gradients_on_hopper_err_as_pytorch_s_kernel(size):
    """With so many keys, most of dS lies among the denormals."""
    problem = parse_problem(f"{SIZES} {DIMS} -t f16 -seq_len_k 2000")
    arrays = arrays_of(problem)
    arrays["d_out"][...] *= size
    require_accuracy(problem, arrays, arch=gpu.ARCH, pytorch=fused)


@pytest.mark.full
def test_a_strong_sink_at_the_first_key(chip):
    problem = parse_problem(f"{SIZES} {DIMS} -t f16 -bias_broadcast head,row")
    arrays = arrays_of(problem)
    arrays["bias"][..., 0] = 14
    require_accuracy(problem, arrays, arch=chip)


@pytest.mark.full
def test_rows_that_lie_wholly_at_a_finite_fill(chip):
    problem = parse_problem(f"{SIZES} {DIMS} -t bf16 -bias_broadcast head -gradients_of bias")
    arrays = arrays_of(problem)
    arrays["bias"][..., :40, :] = arrays["bias"][..., :40] = torch.finfo(torch.bfloat16).min
    require_accuracy(problem, arrays, arch=chip)


def balanced_problem(flags):
    return parse_problem(f"{SIZES} {DIMS} -t f32 {flags}")


@pytest.mark.full
def test_f32_with_alibi(chip):
    problem = balanced_problem(f"{CASES['packed-f32']} -alibi")
    require_accuracy(problem, arrays_of(problem), arch=chip)


@pytest.mark.full
def test_the_slopes_gradient_in_f32(chip):
    """It is four numbers, and in one draw PyTorch's may all be right to the last bit by chance."""
    problem = balanced_problem(f"{CASES['packed-f32']} -alibi -gradients_of alibi_slopes")
    draws = arrays_of(problem), *(arrays_of(problem, rand=seed) for seed in (20, 30, 40))
    require_accuracy(problem, *draws, arch=chip)


def test_f32_rows_with_one_dominant_key(arch):
    problem = balanced_problem("-seq_len_q 70 -bias_broadcast head -gradients_of bias")
    arrays = arrays_of(problem)
    arrays["bias"][..., 0] = 14
    require_accuracy(problem, arrays, arch=arch)


@pytest.mark.full
@pytest.mark.parametrize("has_shares", [True, False])
def test_f32_counts_the_keys_of_another_call_however_little_they_weigh(has_shares, arch):
    """A ring gives the merged LSE in place of a share."""

    def in_two_calls(problem, arrays, arch):
        q, k, v, bias, d_out = (arrays[name] for name in ("q", "k", "v", "bias", "d_out"))
        calls = [
            ((q, k[:, :, keys], v[:, :, keys]), {"bias": bias[..., keys], "scale": problem.scale, "arch": arch})
            for keys in (slice(80), slice(80, None))
        ]
        outputs, lses = zip(*(rockgen.attention(*own, return_lse=True, **given) for own, given in calls), strict=True)
        out, merged = rockgen.merge_attention(outputs, lses, arch=arch)
        shares = torch.from_numpy(np.stack(lses)).softmax(0).numpy()
        terms = zip(lses, shares, strict=True) if has_shares else [(merged, None)] * 2
        parts = [
            rockgen.attention_backward(d_out, *own, out, lse, share=share, **given)
            for (own, given), (lse, share) in zip(calls, terms, strict=True)
        ]
        dq, dk, dv = zip(*parts, strict=True)
        return sum(dq), np.concatenate(dk, 2), np.concatenate(dv, 2)

    problem = balanced_problem("-seq_len_k 160 -bias_broadcast head")
    arrays = arrays_of(problem)
    arrays["bias"][..., 80:] -= np.linspace(0, 20, 150, dtype=np.float32)[:, None]
    require_accuracy(problem, arrays, arch=arch, ours=in_two_calls)


@pytest.mark.parametrize("flags", first_by_default("-causal", "-causal_look_back 4095 -deterministic", "-dropout 0.1"))
def test_memory_is_linear_in_the_length(flags, arch):
    def workspace(length):
        sizes = f"-seq_len_q {length} -seq_len_k {length} -num_heads_q 32 -num_heads_kv 8"
        problem = parse_problem(f"-backward -transK {sizes} {DIMS} {flags}")
        call = problem.call
        return bind(rockgen.compile(problem, arch=arch).plan, call.inputs + call.outputs, call.scalars).workspace_bytes

    lengths = 2**14, 2**17, 2**20
    # dQ in f32, and a few numbers for each row.
    assert all(workspace(length) <= length * 32 * (64 + 8) * 4 for length in lengths)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", ["-causal", "-bias_broadcast batch,row -sinks -alibi -gradients_of bias,sinks,alibi_slopes", "-t f32"]
)
def test_a_deterministic_pass_gives_the_same_bits_on_a_gpu(flags):
    """Long enough for many workgroups to add to each element, in an order that changes."""
    problem = parse_problem(f"{SIZES} {DIMS} -g 2 -seq_len_q 1000 -seq_len_k 1000 -deterministic {flags}")
    program = rockgen.compile(problem, arch=gpu.ARCH)
    gpu.require()
    inputs = backward_inputs(problem, DataOptions())
    require_same_results(lambda: run_problem(problem, program, inputs), 10)
