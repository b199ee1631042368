"""The output of `seedline inspect`: a description of a model of any kind, as JSON and for the terminal."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from rich.console import Group

from seedline.edge.reports.formatting import escape_text, format_percent
from seedline.models.model_file import CPU_GRAPH, FLOAT_GRAPH, GPU_GRAPHS, Model, ModelCard
from seedline.tools.output.terminal import build_key_value_table, build_table

GRAPH_TITLES = {
    FLOAT_GRAPH: "FP32",
    CPU_GRAPH: "INT8, CPU",
    GPU_GRAPHS["int8"]: "INT8, TensorRT",
    GPU_GRAPHS["fp16"]: "FP16, TensorRT",
}
_MAX_VALUE_LENGTH = 200  # in characters, in the terminal; the JSON has the full value


class HeldOutSummary(NamedTuple):
    """The held-out results of one class."""

    view_count: int
    source_count: int
    recall: float

    def to_json(self) -> dict[str, float]:
        """Return the object that represents this class in JSON output."""
        return {"views": self.view_count, "sources": self.source_count, "recognised": self.recall}


def summarize_held_out(model: Model[ModelCard]) -> dict[str, HeldOutSummary]:
    """Return the summary of each class that has held-out rows. Grey views are used only if there are no others."""
    classes = model.card.classes
    rows = model.held_out if model.held_out["grey"].all() else model.held_out[~model.held_out["grey"]]
    return {
        name: HeldOutSummary(
            view_count=len(class_rows),
            source_count=len(np.unique(class_rows["source"])),
            recall=float(np.mean(class_rows["logits"][:, : len(classes)].argmax(axis=1) == label)),
        )
        for label, name in enumerate(classes)
        if len(class_rows := rows[rows["label"] == label])
    }


def serialize_model_info(model: Model[ModelCard]) -> dict[str, object]:
    """Return the document that `seedline inspect --json` writes."""
    return {
        "card": model.card.model_dump(mode="json", by_alias=True),
        "sha256": model.digest,
        "input": {"type": model.samples.dtype.name, "shape": list(model.samples.shape[1:])},
        "scores": model.score_count,
        "graph_bytes": {name: len(model.graphs[name]) for name in sorted(model.graphs)},
        "held_out": {name: summary.to_json() for name, summary in summarize_held_out(model).items()},
        "fingerprints": _count_fingerprints(model),
    }


def format_model_info(model: Model[ModelCard]) -> Group:
    """Return the terminal tables that describe `model`: its card, its classes and its graphs."""
    classes = model.card.classes
    card = model.card.model_dump(mode="json", by_alias=True)
    del card["classes"]
    provenance = card.pop("provenance")
    quantization = provenance.pop("quantization", {})
    output_descriptions = {
        len(classes): "a score for each class",
        len(classes) + 1: "a score for each class, and one for an unknown object",
    }
    properties = [
        *_format_entries(card),
        ("Input", f"{' x '.join(map(str, model.samples.shape[1:]))}, {model.samples.dtype.name}"),
        ("Output", output_descriptions.get(model.score_count, f"{model.score_count:,} numbers")),
        *_format_entries(provenance),
        ("Fingerprints", f"{_count_fingerprints(model):,}"),
        ("SHA-256", model.digest),
    ]
    summaries = summarize_held_out(model)
    class_rows = [(escape_text(name), *_format_held_out_cells(summaries.get(name))) for name in classes]
    graph_rows = [
        (
            GRAPH_TITLES.get(name, escape_text(name)),
            format_byte_count(len(graph)),
            *_format_quantization_cells(quantization.get(name)),
        )
        for name, graph in sorted(model.graphs.items())
    ]
    return Group(
        build_key_value_table(properties),
        build_table(("Class", "Held-out views", "Sources", "Recognised"), class_rows),
        build_table(("Graph", "Size", "Layers in float", "Drift"), graph_rows),
    )


def format_byte_count(byte_count: int) -> str:
    """Format `byte_count` in kB or MB."""
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1e6 else f"{byte_count / 1e3:.0f} kB"


def _count_fingerprints(model: Model[ModelCard]) -> int:
    return 0 if model.fingerprints is None else len(model.fingerprints)


def _format_held_out_cells(summary: HeldOutSummary | None) -> tuple[str, str, str]:
    if summary is None:
        return "-", "-", "-"
    return f"{summary.view_count:,}", f"{summary.source_count:,}", format_percent(summary.recall)


def _format_quantization_cells(record: Mapping[str, Any] | None) -> tuple[str, str]:
    if not record:
        return "-", "-"
    return f"{len(record['kept_in_float'])} of {record['layers']}", f"{record['drift']:.2%}"


def _format_entries(entries: Mapping[str, object]) -> list[tuple[str, str]]:
    rows = []
    for key, value in entries.items():
        text = escape_text(_format_json_value(value))
        if len(text) > _MAX_VALUE_LENGTH:
            text = f"{text[:_MAX_VALUE_LENGTH]}..."
        rows.append((escape_text(key).replace("_", " ").capitalize(), text))
    return rows


def _format_json_value(value: object) -> str:
    match value:
        case dict():
            return ", ".join(f"{key}: {_format_json_value(item)}" for key, item in value.items())
        case [dict(), *_]:
            return "see --json"
        case list():
            return ", ".join(map(_format_json_value, value))
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.4g}"
    return "none" if value is None else str(value)
