"""A vLLM engine in a process of its own, since one process cannot start several."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import rockgen
from rockgen import calls

ENGINE = {"enable_chunked_prefill": True, "enable_prefix_caching": True, "max_num_batched_tokens": 24}
ENGINE |= {"dtype": "float32", "block_size": 32, "max_num_seqs": 4, "max_model_len": 64, "kv_cache_memory_bytes": 2**26}
ENGINE |= {"enforce_eager": True, "distributed_executor_backend": "uni"}


def generate(model, rounds, backend, tokens=3, **options):
    """Runs rounds of prompts on one engine. Gives the results, and the tokens in each call of our functions."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_generate, str(model), rounds, backend, tokens, options).result()


def _generate(model, rounds, backend, tokens, options):
    os.environ.update(
        ROCKGEN_VLLM_ON_CPU="1" if backend else "0",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
    )
    import vllm

    ran = {"attention": [], "append_kv": []}

    def counted(function):
        def call(*arrays, **keywords):
            if not calls.is_recording():
                ran[function.__name__].append(len(arrays[0 if function.__name__ == "attention" else 2]))
            return function(*arrays, **keywords)

        return call

    rockgen.attention, rockgen.append_kv = counted(rockgen.attention), counted(rockgen.append_kv)
    engine = vllm.LLM(model, attention_backend=backend, **ENGINE | options)
    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    ready = calls.kept_program.cache_info().misses
    run = engine.embed if options.get("runner") == "pooling" else partial(engine.generate, sampling_params=sampling)
    results = [result for prompts in rounds for result in run(prompts, use_tqdm=False)]
    assert calls.kept_program.cache_info().misses == ready, "a request has waited for the compiler"
    return results, ran
