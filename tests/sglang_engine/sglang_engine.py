"""Runs one real engine for test_sglang_engines.py. Its scheduler is a process of its own."""

import gzip
import json
import os
from collections import Counter
from functools import partial
from pathlib import Path

from support.engine_steps import prompts, run_job, through_graphs

VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",  # or a failed engine waits for a minute
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
}
OPTIONS = {
    "skip_tokenizer_init": True,
    "disable_radix_cache": True,
    "attention_backend": "triton",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "context_length": 256,
    "max_running_requests": 48,
    "chunked_prefill_size": 2048,
    "cuda_graph_bs_decode": [1, 4, 16],
    "cuda_graph_bs_prefill": [16, 32],
    "max_total_tokens": 8192,  # with a cache of a fixed size, engines can share a GPU
    "mem_fraction_static": 0.95,
    "sleep_on_idle": True,
    "log_level": "info",
}


def generate(llm, sequences, steps, **options):
    how = {"temperature": 0, "ignore_eos": True, "max_new_tokens": steps}
    outputs = llm.generate(input_ids=sequences, sampling_params=how, **options)
    return [out["meta_info"] for out in outputs]


def scores(llm, sequences):
    """The log-probability of each token but the first."""
    outputs = generate(llm, sequences, 1, return_logprob=True, logprob_start_len=0)
    return [[value for value, *_ in out["input_token_logprobs"][1:]] for out in outputs]


def decode(llm, sequences, steps=12):
    """For each sequence, its new tokens and their log-probabilities."""
    outputs = generate(llm, sequences, steps, return_logprob=True)
    rows = [out["output_token_logprobs"] for out in outputs]
    return [([step[1] for step in row], [step[0] for step in row]) for row in rows]


def profiled(llm, work):
    """How often each kernel ran, and each call of the driver was made."""
    folder = Path("profile").absolute()
    llm.start_profile(output_dir=str(folder), activities=["GPU"], with_stack=False)
    work()
    llm.stop_profile()
    [trace] = folder.iterdir()
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return Counter(event.get("name", "")[:80] for event in events)


def agreement(llm, job):
    """With `reload`, it has started on other weights than those that it is to serve."""
    if "reload" in job:
        yield "at first", scores(llm, prompts(16, 96))
        done, message, *_ = llm.update_weights_from_disk(job["reload"])
        assert done, message
    yield "scores", scores(llm, prompts(16, 96))
    yield "graphs", through_graphs(partial(decode, llm), partial(scores, llm))
    yield "profile", profiled(llm, lambda: decode(llm, prompts(3, 5), 4))


def start(job):
    # By default, torch's store would listen on every address.
    store = Path("store").absolute().as_uri()
    os.environ.update(VARIABLES, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=store)
    from sglang import Engine

    return Engine(model_path=job["model"], **OPTIONS | job["options"])


if __name__ == "__main__":
    run_job(start, globals())
