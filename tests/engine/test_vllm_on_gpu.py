"""What only real kernels can show of vLLM's layers: its own results, graphs and exact bits."""

import pytest

pytest.importorskip("vllm", reason="needs vLLM")

import torch
from support.engine_checkpoints import W4A8_TOKENS, W4A8_WIDTH, error, states, tolerance
from vllm.v1.worker.workspace import lock_workspace
from vllm_layers import expected, load

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("plugin")]

both_forms = pytest.mark.parametrize("setting", ["strict", "strict,modular"])


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("qwen3", "compressed_int4"),
        ("qwen3", "compressed_nvfp4"),
        ("gpt_oss", "mxfp4"),
        ("qwen3", "bf16"),
        ("qwen3", "fp8_block"),
        ("qwen3", "compressed_fp8_channel"),
        ("qwen3", "modelopt_fp8"),
        ("deepseek", "fp8_block"),
    ],
)
def test_we_are_as_near_to_the_model_as_vllm_is(plugin, checkpoint, architecture, scheme):
    model, folder = checkpoint(architecture, scheme)
    x, ours = states(model, 100), load(folder)
    got, wanted = ours(x), expected(model, ours, x)
    plugin("0")
    stock = load(folder, moe_backend="marlin" if scheme == "mxfp4" else "auto")
    errors = error(got, wanted), error(theirs := stock(x), wanted), error(got, theirs)
    print(architecture, scheme, stock.form, "ours, vLLM's, between: %.4f %.4f %.4f" % errors)  # noqa: UP031
    assert stock.form != ours.form and errors[0] < 1.25 * errors[1]
    assert errors[2] < 1.5 * tolerance(scheme)


@both_forms
def test_w4a8_rounds_the_activations_of_a_large_batch(plugin, checkpoint, setting):
    plugin(setting)
    model, folder = checkpoint("qwen3", "compressed_w4a8", width=W4A8_WIDTH)
    loaded, x = load(folder, max_num_batched_tokens=W4A8_TOKENS), states(model, W4A8_TOKENS)
    found = error(loaded(x), expected(model, loaded, x))
    assert tolerance("compressed_int4") < found < tolerance("compressed_w4a8")


@both_forms
@pytest.mark.parametrize("scheme", ["bf16", "fp8_block", "modelopt_fp8", "compressed_nvfp4"])
def test_a_graph_sees_new_padding_and_reloaded_weights(plugin, checkpoint, scheme, setting):
    plugin(setting)
    model, folder = checkpoint("qwen3", scheme)
    loaded, graphs = load(folder), []
    loaded(states(model, 64))
    lock_workspace()
    for size in (16, 2):
        x, padding = states(model, size), torch.ones(size, dtype=torch.bool, device="cuda")
        loaded(x, padding)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs.append((graph, x, padding, loaded(x, padding)))
    for seed in (0, 1):
        model, folder = checkpoint("qwen3", scheme, seed=seed)
        if seed:
            loaded.reload(folder)
        for graph, x, padding, out in graphs:
            real = len(x) // 2 + seed
            x.normal_()
            padding.copy_(torch.arange(len(x)) >= real)
            graph.replay()
            assert error(out[:real], expected(model, loaded, x)[:real]) < tolerance(scheme)
            assert not out[real:].any()


@both_forms
@pytest.mark.parametrize("scheme", ["bf16", "fp8_block"])
def test_vllms_switch_makes_a_token_independent_of_its_batch(
    plugin, monkeypatch, checkpoint, scheme, setting
):
    plugin(setting)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, folder = checkpoint("qwen3", scheme)
    loaded, x = load(folder), states(model, 300)
    loaded.block.gate.forward = lambda x: (x[:, :16].contiguous(), None)  # which is vLLM's to fix
    whole = loaded(x)
    for start, stop in ((0, 1), (7, 9), (20, 24), (100, 133)):
        assert torch.equal(loaded(x[start:stop]), whole[start:stop])
