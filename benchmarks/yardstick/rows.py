"""Reads results: a JSON line for the card, and then one for each case."""

import json
from pathlib import Path
from typing import Any

from cases import Case
from peers import PEERS

Row = dict[str, Any]
RECORDED = Path(__file__).with_name("h100.jsonl")


def read(path: Path) -> tuple[str | None, dict[Case, Row]]:
    """The GPU's name, and the rows. Lines that the peers print are left out."""
    lines = [json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")]
    gpu = next((line["gpu"] for line in lines if "gpu" in line), None)
    return gpu, {case_of(row): row for row in lines if "model" in row}


def case_of(row: Row) -> Case:
    return Case(row["model"], row["format"], row["tokens"], row.get("skew", 0))


def best_peer(row: Row) -> float:
    return min(row[peer] for peer in PEERS if peer in row)
