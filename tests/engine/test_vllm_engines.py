"""Real engines on a GPU, with nothing stubbed. Those that the chosen tests need start together.

They all need over three minutes on 16 cores.
"""

import json
import os
import re
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import requests
import vllm_engine
from support.engine_adapters import RANK, write_adapter
from support.engine_checkpoints import VOCABULARY, write
from support.engine_processes import (
    OUR_GEMMS,
    SAME_MODEL,
    Engines,
    assert_agreement,
    distance,
    launches,
    needs,
)
from support.engine_steps import prompts

pytestmark = [pytest.mark.hopper, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

LAYERS = 4
CASES = [
    "qwen3-bf16",
    "qwen3-fp8_block",
    "qwen3-fp8_tensor",
    "qwen3-compressed_fp8_channel",
    "qwen3-modelopt_fp8",
    "deepseek-fp8_block",
    "qwen3-compressed_int4",
    "qwen3-compressed_nvfp4",
    "qwen3-modelopt_nvfp4",
    "gpt_oss-mxfp4",
]
W4A8 = "qwen3-compressed_w4a8"
# So small a model would never be given W4A8's kernels while it has others.
ONLY_FP8 = {"id": "a16", "reason": "A test.", "match": {"sorted": True, "fp8_tokens": False}}
# These start no stock engine of their own, whose Marlin the driver would have to compile. Each is
# held to the distance from the twin of a stock engine that rounds its activations alike.
AS_NEAR_AS = {
    "qwen3-awq": "qwen3-compressed_nvfp4",
    "qwen3-compressed_int8": "qwen3-compressed_nvfp4",
    "qwen3-modelopt_mxfp8": "qwen3-compressed_nvfp4",
    W4A8: "qwen3-fp8_block",
}
COMPILED = {"qwen3-compressed_nvfp4": "strict", "qwen3-fp8_block": "strict,modular"}
GRAPHS = {"cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": [1, 4, 16, 32]}
SERVED = "qwen3-compressed_nvfp4"
# How many others come first, of how many.
PLACES = [(0, 0), (1, 1), (0, 2), (3, 3), (5, 8), (20, 39)]

OUR_LOGITS = re.compile(r"logits(::|7)project")
THEIR_GEMMS = re.compile(r"fused_moe_kernel|marlin_moe|GroupProblemShape")


def twin(case):
    """The same model, in a scheme that vLLM gives to another of its back ends."""
    architecture, scheme = case.split("-")
    return f"{architecture}-{'compressed_int4' if scheme == 'bf16' else 'bf16'}"


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def engines(request, checkpoint, tmp_path_factory, port):
    started = Engines(
        request, tmp_path_factory, lambda case: {"twin": twin(case), "peer": AS_NEAR_AS.get(case)}
    )

    def folder_of(case, seed=0):
        return str(checkpoint(*case.split("-"), LAYERS, seed)[1])

    def run(name, model, setting, options, task="agreement", variables=(), **more):
        job = {"model": model, "task": task, "options": options, **more}
        variables = dict(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0", CUBIN_LOADER_VLLM=setting)
        engine = started.start(name, [vllm_engine.__file__], variables, job)
        # The longest are those that torch compiles, and those whose Marlin the driver compiles.
        if engine and options.get("enforce_eager") and not re.match("stock.*(int|fp)4", name):
            os.setpriority(os.PRIO_PROCESS, engine.process.pid, 5)

    with started:
        for case, setting in COMPILED.items():
            options = {"compilation_config": GRAPHS, "enable_sleep_mode": True}
            options["kv_cache_memory_bytes"] = 6 << 30  # more than the others can take meanwhile
            more = {"reload": folder_of(case), "lock": str(started.root / "sleep.lock")}
            run(f"compiled-{case}", folder_of(case, 1), setting, options, "lifecycle", **more)
        adapter = started.root / "adapter"
        merged = write_adapter(adapter, checkpoint("qwen3", "bf16", LAYERS, 0)[0])
        options = {"compilation_config": GRAPHS, "enable_lora": True, "max_lora_rank": 2 * RANK}
        run("lora", folder_of("qwen3-bf16"), "strict", options, "adapted", adapter=str(adapter))
        _add_tokenizer(Path(folder_of(SERVED)))
        command = ["-m", "vllm.entrypoints.cli.main", "serve", folder_of(SERVED), "--enforce-eager"]
        command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=small"]
        for name in ("max_model_len", "kv_cache_memory_bytes", "gpu_memory_utilization"):
            command += [f"--{name.replace('_', '-')}={vllm_engine.OPTIONS[name]}"]
        started.start("server", command, {"CUBIN_LOADER_VLLM": "1"})
        eager = {"enforce_eager": True}
        run("merged", str(write(started.root / "with-adapter", merged, "bf16")), "0", eager)
        for case in dict.fromkeys([*reversed(CASES), *map(twin, CASES)]):
            # vLLM's first choice for MXFP4 needs the very Triton that it was released with.
            backend = {"moe_backend": "marlin"} if "mxfp4" in case else {}
            run(f"stock-{case}", folder_of(case), "0", eager | backend)
        (quirks := started.root / "quirks.json").write_text(json.dumps({"quirks": [ONLY_FP8]}))
        for case in (*CASES, *AS_NEAR_AS):
            variables = {"CUBIN_LOADER_QUIRKS": str(quirks)} if case == W4A8 else {}
            run(f"ours-{case}", folder_of(case), "strict", eager, variables=variables)
        fixed, options = {"VLLM_BATCH_INVARIANT": "1"}, eager | {"attention_backend": "FLASH_ATTN"}
        run("invariant", folder_of(CASES[0]), "strict", options, "invariance", fixed, places=PLACES)
        yield started


def _add_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w2"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def noise(engines, case):
    """Between two of vLLM's own back ends."""
    return distance(*(engines[f"stock-{each}"]["scores"] for each in (case, twin(case))))


@pytest.mark.parametrize("case", [*CASES, *AS_NEAR_AS])
@needs("ours-{case}")
def test_our_kernels_ran_and_vllms_did_not(engines, case):
    ours = engines[f"ours-{case}"]
    assert launches(ours["profile"], OUR_GEMMS) >= 2 * LAYERS * 3, ours["profile"]
    assert launches(ours["profile"], THEIR_GEMMS) == 0
    # gpt-oss calls its gate itself. The others decode at least twice.
    assert launches(ours["profile"], OUR_LOGITS) >= 2 * LAYERS or case.startswith("gpt_oss")
    assert "model.layers.{0-3}.mlp.experts: ours (" in ours.log


@pytest.mark.parametrize("case", CASES)
@needs("ours-{case}", "stock-{case}", "stock-{twin}")
def test_log_probabilities_agree_as_those_of_two_of_vllms_back_ends_do(engines, case):
    names = f"ours-{case}", f"stock-{case}", f"stock-{twin(case)}"
    assert_agreement(case, *(engines[name]["scores"] for name in names))
    assert launches(engines[f"stock-{case}"]["profile"], OUR_GEMMS) == 0


@pytest.mark.parametrize("case", ["qwen3-fp8_tensor", "qwen3-compressed_fp8_channel"])
@needs("ours-{case}", "stock-{case}", "stock-{twin}", "stock-qwen3-fp8_block")
def test_finer_scales_part_us_from_vllm_no_more_than_they_part_its_own_kernels(engines, case):
    """We scale each 128 activations, which vLLM does only if the same weights come in blocks."""
    names = f"ours-{case}", f"stock-{case}", "stock-qwen3-fp8_block"
    ours, coarse, fine = (engines[name]["scores"] for name in names)
    to_coarse, to_fine = distance(ours, coarse), distance(ours, fine)
    between = distance(coarse, fine)
    print(f"{case}: ours to stock {to_coarse:.4f}, to blocks {to_fine:.4f}, between {between:.4f}")
    assert to_coarse < 1.1 * between and to_fine < noise(engines, case)


@pytest.mark.parametrize("case", AS_NEAR_AS)
@needs("ours-{case}", "stock-{peer}", "stock-{twin}")
def test_log_probabilities_are_as_near_to_the_twins_as_another_schemes_are(engines, case):
    ours, wanted = engines[f"ours-{case}"]["scores"], engines[f"stock-{twin(case)}"]["scores"]
    found, between = distance(ours, wanted), noise(engines, AS_NEAR_AS[case])
    print(f"{case}: ours to the twin {found:.4f}, stock {AS_NEAR_AS[case]} to it {between:.4f}")
    assert found < 1.25 * between


@needs(f"ours-{W4A8}")
def test_w4a8s_own_kernels_ran(engines):
    assert launches(engines[f"ours-{W4A8}"]["profile"], re.compile("quantize_rows")) >= 2 * LAYERS


@needs("lora", "merged", "stock-qwen3-bf16")
def test_an_adapter_gives_the_merged_model(engines):
    ours, merged, plain = (engines[name] for name in ("lora", "merged", "stock-qwen3-bf16"))
    found = distance(ours["scores"], merged["scores"])
    assert found < min(SAME_MODEL, distance(plain["scores"], merged["scores"]) / 4)
    assert distance(ours["scores with none"], plain["scores"]) < SAME_MODEL
    assert distance(*ours["graphs"].values()) < SAME_MODEL
    assert launches(ours["profile"], re.compile("adapt")) >= 2 * LAYERS * 3
    assert not launches(ours["profile"], THEIR_GEMMS)


@pytest.mark.parametrize("case", COMPILED)
@needs("compiled-{case}")
def test_compiled_with_full_and_piecewise_graphs(engines, case):
    engine = engines[f"compiled-{case}"]
    first, profile = engine["at first"], engine["profile"]
    drift = distance(first["decoded"], first["rescored"])
    print(f"{case}: decoded to rescored {drift:.4f}; {engine['seconds to start']:.0f} s to start")
    assert drift < SAME_MODEL
    assert launches(profile, OUR_GEMMS) >= 2 * LAYERS * 3 and not launches(profile, THEIR_GEMMS)
    assert launches(profile, OUR_LOGITS) >= 2 * LAYERS, profile
    assert launches(profile, re.compile("GraphLaunch")) >= 2 + LAYERS, profile


@pytest.mark.parametrize("case", COMPILED)
@needs("compiled-{case}", "ours-{case}")
def test_a_reload_reaches_the_captured_graphs(engines, case):
    engine, fresh = engines[f"compiled-{case}"], engines[f"ours-{case}"]["scores"]
    before, after = (distance(engine[step]["scores"], fresh) for step in ("at first", "reloaded"))
    drift = distance(engine["reloaded"]["decoded"], engine["reloaded"]["rescored"])
    print(f"{case}: to a fresh engine {before:.4f}, then {after:.4f}; drift {drift:.4f}")
    assert after < SAME_MODEL < before / 4 and drift < SAME_MODEL


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize("case", COMPILED)
@needs("compiled-{case}")
def test_sleep_changes_no_bit(engines, case, level):
    engine = engines[f"compiled-{case}"]
    assert engine[f"after sleep {level}"] == engine["reloaded"]


@needs("invariant")
def test_batch_invariance(engines):
    engine = engines["invariant"]
    alone, *among_others = engine["runs"]
    assert among_others == [alone] * len(among_others)
    assert launches(engine["profile"], OUR_GEMMS) >= 2 * LAYERS * 3


@needs("server", f"ours-{SERVED}")
def test_vllm_serve_answers(engines, port):
    server, url = engines["server"], f"http://127.0.0.1:{port}"
    [tokens] = prompts(1, 96)
    server.wait_for("health", lambda: requests.get(f"{url}/health", timeout=5).raise_for_status())
    request = {"model": "small", "prompt": tokens}
    request |= {"max_tokens": 8, "ignore_eos": True, "temperature": 0, "prompt_logprobs": 0}
    answer = requests.post(f"{url}/v1/completions", json=request, timeout=60)
    assert answer.status_code == 200, answer.text
    [choice], usage = answer.json()["choices"], answer.json()["usage"]
    assert usage["completion_tokens"] == 8 and choice["text"].strip().startswith("w")
    assert "model.layers.{0-3}.mlp.experts: ours (NVFP4 by groups of 16, fused" in server.log
    steps = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    scores = [step[str(token)]["logprob"] for token, step in steps]
    assert distance(scores, engines[f"ours-{SERVED}"]["scores"][0]) < SAME_MODEL
