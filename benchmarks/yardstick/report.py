"""Tables and a chart of a side-by-side run: python report.py RESULTS.jsonl CHART.svg

With no chart, it prints a summary by model and skew, for runs beyond the scored cases.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot
from rows import Row, best_peer, read


def distinct(rows: list[Row], key: str) -> list[object]:
    return list(dict.fromkeys(row[key] for row in rows))


def where(rows: list[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if all(row[key] == value for key, value in wanted.items())]


def table(head: list[object], lines: Iterable[list[object]]) -> None:
    for cells in (head, ["---"] * len(head), *lines):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


def mean(rows: list[Row]) -> str:
    return f"{geometric_mean(best_peer(row) / row['ours'] for row in rows):.2f}"


def worst(rows: list[Row]) -> str:
    return min((mean([row]) for row in rows), key=float)


def by_model(rows: list[Row]) -> None:
    def line(model: object) -> list[object]:
        own = where(rows, model=model)
        cells = (
            " / ".join(mean(where(own, format=fmt, skew=skew)) for skew in distinct(rows, "skew"))
            for fmt in formats
        )
        return [model, *cells, worst(own)]

    formats = distinct(rows, "format")
    table(["Model", *formats, "Worst case"], map(line, distinct(rows, "model")))
    for row in rows:
        if row["ours"] > best_peer(row):
            print(
                "lost:", *(row[key] for key in ("model", "format", "tokens", "skew")), mean([row])
            )


def speedups(rows: list[Row]) -> None:
    def line(name: object, own: list[Row]) -> list[object]:
        return [name, *(mean(where(own, tokens=t)) for t in tokens), mean(own), worst(own)]

    tokens = distinct(rows, "tokens")
    lines = [line(fmt, where(rows, format=fmt)) for fmt in distinct(rows, "format")]
    table(["Format", *tokens, "All", "Worst case"], [*lines, line("All", rows)])


def floors(rows: list[Row]) -> None:
    def over(rows: list[Row]) -> str:
        return f"{geometric_mean(row['ours'] / row['floor'] for row in rows):.2f}"

    def line(name: object, own: list[Row]) -> list[object]:
        return [name, *(over(where(own, tokens=t)) for t in tokens), over(own)]

    tokens = distinct(rows, "tokens")
    lines = [line(fmt, where(rows, format=fmt)) for fmt in distinct(rows, "format")]
    table(["Over the floor", *tokens, "All"], [*lines, line("All", rows)])


def cases(rows: list[Row]) -> None:
    def cell(row: Row) -> str:
        text = f"{row['ours']:.0f} / {best_peer(row):.0f} / {row['floor']:.0f}"
        return f"**{text}**" if row["ours"] > best_peer(row) else text

    def line(model: object, fmt: object) -> list[object]:
        own = where(rows, model=model, format=fmt)
        bandwidth, rate = (max(r[key] / r["ours"] / 1e6 for r in own) for key in ("bytes", "flop"))
        memory = " / ".join(
            str(max(row[f"{who}-workspace"] for row in own) >> 20) for who in ("ours", "vllm")
        )
        return [model, fmt, *map(cell, own), f"{bandwidth:.2f}", f"{rate:.0f}", memory]

    head = ["Model", "Format", *distinct(rows, "tokens"), "TB/s", "TFLOPS", "MiB"]
    table(head, (line(m, f) for m in distinct(rows, "model") for f in distinct(rows, "format")))


def chart(gpu: str, rows: list[Row], path: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed"}
    formats, tokens = distinct(rows, "format"), distinct(rows, "tokens")
    figure, panels = pyplot.subplots(
        1, len(formats), figsize=(10, 3), sharey=True, squeeze=False, layout="constrained"
    )
    for fmt, panel in zip(formats, panels[0], strict=True):
        for label, shift, colour, time in (
            ("cubin-loader", -0.2, "#1f77b4", lambda row: row["ours"]),
            ("best peer", 0.2, "#b0b0b0", best_peer),
        ):
            groups = [where(rows, format=fmt, tokens=count) for count in tokens]
            heights = [
                geometric_mean(time(row) / row["floor"] for row in group) for group in groups
            ]
            panel.bar(
                [x + shift for x in range(len(tokens))], heights, 0.4, label=label, color=colour
            )
        panel.axhline(1, color="black", linewidth=0.8, label="floor")
        panel.set(title=fmt, xlabel="tokens", xticks=range(len(tokens)), xticklabels=tokens)
    panels[0, 0].set_ylabel("time over the floor")
    panels[0, 0].legend(frameon=False)
    figure.suptitle(f"One MoE layer on an {gpu}, over four models; lower is better", fontsize=11)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    gpu, by_case = read(Path(sys.argv[1]))
    results = list(by_case.values())
    if len(sys.argv) > 2:
        speedups(results)
        floors(results)
        cases(results)
        chart(gpu, results, Path(sys.argv[2]))
    else:
        by_model(results)
