"""Real engines on a GPU, with nothing stubbed. Those that the chosen tests need start together.

All have SGLang's usual CUDA graphs: whole ones to decode, and pieces for short prompts.
"""

import re
from functools import cache
from importlib.util import find_spec

import pytest
import sglang_engine
import torch
from support import engine_checkpoints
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

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang"),
]

LAYERS = 4
CASES = ["qwen3-bf16", "qwen3-fp8_block"]
# Repacked weights. It has no stock engine, whose Marlin nvcc would have to compile.
RELOADED = "qwen3-compressed_int4"
THEIR_GEMMS = re.compile("fused_moe_kernel|marlin_moe")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    checkpoint = engine_checkpoints.writer(tmp_path_factory)
    return lambda case, seed=0: str(checkpoint(*case.split("-"), LAYERS, seed)[1])


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory, folder_of):
    def run(name, model, setting, **more):
        job = {"model": model, "task": "agreement", "options": {}, **more}
        started.start(name, [sglang_engine.__file__], {"CUBIN_LOADER_SGLANG": setting}, job)

    with Engines(request, tmp_path_factory) as started:
        for case in CASES:
            run(f"stock-{case}", folder_of(case), "0")
            run(f"ours-{case}", folder_of(case), "strict")
        run(f"ours-{RELOADED}", folder_of(RELOADED, 1), "strict", reload=folder_of(RELOADED))
        yield started


@pytest.fixture(scope="module")
def twin(engines, folder_of):
    """The scores of transformers' own model in FP32, on the CPU while the engines start."""
    from transformers import AutoModelForCausalLM

    @cache
    @torch.inference_mode()
    def scores(architecture):
        folder, tokens = folder_of(f"{architecture}-bf16"), torch.tensor(prompts(16, 96))
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        return model(tokens).logits[:, :-1].log_softmax(2).gather(2, tokens[:, 1:, None])[..., 0]

    return lambda case: scores(case.split("-")[0]).tolist()


@pytest.mark.parametrize("case", CASES)
@needs("ours-{case}", "stock-{case}")
def test_log_probabilities_agree(engines, twin, case):
    exact = twin(case)
    ours, stock = (engines[f"{side}-{case}"]["scores"] for side in ("ours", "stock"))
    assert_agreement(case, ours, stock, exact)


@pytest.mark.parametrize("case", [*CASES, RELOADED])
@needs("ours-{case}")
def test_our_kernels_ran_in_graphs_and_sglangs_did_not(engines, case):
    ours = engines[f"ours-{case}"]
    assert launches(ours["profile"], OUR_GEMMS) >= 2 * LAYERS * 3, ours["profile"]
    assert launches(ours["profile"], THEIR_GEMMS) == 0
    assert launches(ours["profile"], re.compile("GraphLaunch")) >= 2 + LAYERS, ours["profile"]
    assert "model.layers.{0-3}.mlp.experts: ours (" in ours.log


@pytest.mark.parametrize("case", CASES)
@needs("stock-{case}")
def test_turned_off_sglangs_kernels_ran(engines, case):
    profile = engines[f"stock-{case}"]["profile"]
    assert launches(profile, THEIR_GEMMS) >= 2 * LAYERS * 3, profile
    assert launches(profile, OUR_GEMMS) == 0


@pytest.mark.parametrize("case", [*CASES, RELOADED])
@needs("ours-{case}")
def test_decoding_through_graphs_agrees_with_rescoring(engines, case):
    engine = engines[f"ours-{case}"]
    drift = distance(engine["graphs"]["decoded"], engine["graphs"]["rescored"])
    print(f"{case}: decoded to rescored {drift:.4f}; {engine['seconds to start']:.0f} s to start")
    assert drift < SAME_MODEL


@needs(f"ours-{RELOADED}", "stock-qwen3-bf16")
def test_an_update_from_disk_gives_the_new_model(engines, twin):
    engine, exact = engines[f"ours-{RELOADED}"], twin(RELOADED)
    before, after = (distance(engine[step], exact) for step in ("at first", "scores"))
    between = distance(engines["stock-qwen3-bf16"]["scores"], exact)
    print(f"{RELOADED}: to the twin {before:.4f}, then {after:.4f}; stock BF16 to it {between:.4f}")
    assert after < 1.25 * between < SAME_MODEL < before / 4
