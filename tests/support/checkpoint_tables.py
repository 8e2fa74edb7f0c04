"""Run this to write the tables of architectures and schemes into docs/checkpoints.md."""

import re
from collections import defaultdict
from pathlib import Path

from cubin_loader.moe.checkpoint.architectures.table import ARCHITECTURES, REFUSED
from cubin_loader.moe.checkpoint.schemes.table import WRITERS


def said(value, text):
    """`text`, and the key of config.json that it depends on."""
    return value and (f"{text} (`{value}`)" if isinstance(value, str) else text)


def architectures():
    kinds = defaultdict(list)
    for name, model in ARCHITECTURES.items():
        routing = [
            model.score.replace("_", "-"),
            model.selection_bias and "bias" + " on the logits" * (model.bias_on == "logit"),
            model.groups and f"groups by {model.groups.replace('_', ' ')}",
            model.normalize and ("normalized" if model.normalize is True else "maybe normalized"),
            model.scale != 1 and "scaled",
        ]
        others = [
            model.scale_input is True and "weights on the input",
            said(model.logit_cap, "soft cap"),
            model.table and "ids from a table in some layers",
            model.identity_experts and "identity experts",
            model.router_norm and "normed router",
            model.expert_scale and "a scale for each expert",
            model.activation == "swigluoai" and "gpt-oss's SwiGLU",
            said(model.limit, "limit after the SiLU" if model.limit_after_silu else "limit"),
            model.biased and "biases",
            model.shared_gate and "gated shared expert",
            model.averaged and "may be softmax, and averaged with its shared expert",
            model.latent and "may be latent",
        ]
        kinds[tuple(", ".join(filter(None, words)) for words in (routing, others))].append(name)
    return [(", ".join(names), *kind) for kind, names in kinds.items()]


def refused():
    return [
        (name, cause[0].upper() + cause[1:], remedy) for name, (cause, remedy) in REFUSED.items()
    ]


def schemes():
    return [(", ".join(f"`{m}`" for m in w.methods), w.loads, w.refuses) for w in WRITERS]


def filled(page):
    tables = {"`model_type`": architectures(), "Refused": refused(), "`quant_method`": schemes()}
    for head, rows in tables.items():
        body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        page, count = re.subn(rf"(?m)^(\| {head} \|.*\n.*\n)(\|.*\n)*", rf"\g<1>{body}", page)
        assert count == 1
    return page


if __name__ == "__main__":
    path = Path(__file__).parents[2] / "docs/checkpoints.md"
    path.write_text(filled(path.read_text()))
