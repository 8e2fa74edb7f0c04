"""Runs one real engine for test_vllm_engines.py."""

from collections import Counter
from functools import partial

from support.engine_steps import prompts, run_job, through_graphs

OPTIONS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 256,
    "max_num_seqs": 48,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 1 << 27,
    "gpu_memory_utilization": 0.01,  # with a cache of a fixed size, engines can share a GPU
}


def generate(llm, sequences, adapter=None, **options):
    from vllm import SamplingParams

    how = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
    given = [{"prompt_token_ids": each} for each in sequences]
    return llm.generate(given, how, use_tqdm=False, lora_request=adapter)


def scores(llm, sequences, adapter=None):
    """The log-probability of each token but the first."""
    results = generate(llm, sequences, adapter, max_tokens=1, prompt_logprobs=0)
    return [
        [
            step[token].logprob
            for token, step in zip(tokens[1:], out.prompt_logprobs[1:], strict=True)
        ]
        for tokens, out in zip(sequences, results, strict=True)
    ]


def decode(llm, sequences, steps=12, adapter=None):
    """For each sequence, its new tokens and their log-probabilities."""
    results = generate(llm, sequences, adapter, max_tokens=steps, logprobs=0)
    outputs = [result.outputs[0] for result in results]
    return [
        (
            list(out.token_ids),
            [s[t].logprob for t, s in zip(out.token_ids, out.logprobs, strict=True)],
        )
        for out in outputs
    ]


def profiled(work):
    """How often each kernel ran, and each call of the driver was made."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return Counter(event.name[:80] for event in profile.events())


def agreement(llm, job):
    yield "scores", scores(llm, prompts(16, 96))
    yield "profile", profiled(lambda: decode(llm, prompts(3, 5), 3))


def lifecycle(llm, job):
    """It starts on other weights than those that it is to end with."""
    from filelock import FileLock

    def reload():
        llm.collective_rpc("reload_weights", kwargs={"weights_path": job["reload"]})

    def state():
        first = {"scores": scores(llm, prompts(16, 96))}
        return first | through_graphs(partial(decode, llm), partial(scores, llm))

    yield "at first", state()
    reload()
    yield "reloaded", state()
    for level in (1, 2):
        with FileLock(job["lock"]):  # vLLM checks that sleep raises the whole GPU's free memory
            llm.sleep(level)
            llm.wake_up()
        if level == 2:
            reload()
        yield f"after sleep {level}", state()
    yield "profile", profiled(lambda: decode(llm, prompts(3, 5), 3))


def adapted(llm, job):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("mine", 1, job["adapter"])
    decoding, scoring = (partial(step, llm, adapter=adapter) for step in (decode, scores))
    yield "scores", scoring(prompts(16, 96))
    yield "scores with none", scores(llm, prompts(16, 96))
    yield "graphs", through_graphs(decoding, scoring)
    yield "profile", profiled(lambda: decoding(prompts(3, 5), 3))


def invariance(llm, job):
    first, *others = prompts(40, 3)
    batches = [[*others[:before], first, *others[before:size]] for before, size in job["places"]]
    yield "runs", [decode(llm, batch)[batch.index(first)] for batch in batches]
    yield "profile", profiled(lambda: decode(llm, [first], 3))


def start(job):
    import vllm_environment
    from vllm import LLM

    vllm_environment.register_models()
    return LLM(job["model"], **OPTIONS | job["options"])


if __name__ == "__main__":
    run_job(start, globals())
