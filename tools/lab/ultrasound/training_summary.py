"""The terminal output of `train` and `compare` for the fusion method."""

from collections.abc import Sequence

import numpy as np

from seedline.edge.reports.formatting import format_percent
from seedline.models.decision import compute_thresholds
from seedline.models.heat_damage.card import FusionCard
from seedline.models.heat_damage.comparison_result import FusionComparisonCell
from seedline.models.heat_damage.options import (
    FusionClassifierType,
    FusionMode,
    TextureDescriptor,
    format_band,
    format_frequency,
)
from seedline.models.model_file import Model
from seedline.tools.output.terminal import (
    build_key_value_table,
    build_table,
    console,
    format_small_class_warning,
    print_simulation_notice,
)

_GOOD_LOSS = 0.02
_SMALL_CLASS_SIZE = 50
_SIGNIFICANT_ACCURACY_GAIN = 0.03
_CLASSIFIER_TITLES = [classifier_type.value.upper() for classifier_type in FusionClassifierType]
_TEXTURE_TITLES = {
    TextureDescriptor.GLCM: "GLCM",
    TextureDescriptor.LBP: "LBP",
    TextureDescriptor.TAMURA: "Tamura",
    TextureDescriptor.ALL: "GLCM, LBP and Tamura",
}


def print_training_summary(model: Model[FusionCard]) -> None:
    """Print the per-class results and the settings of a trained fusion model."""
    card = model.card
    held_out = model.held_out
    provenance = model.card.provenance
    rows = []
    for label, name in enumerate(card.classes):
        recall = float(np.mean(held_out["logits"][held_out["label"] == label, :-1].argmax(axis=1) == label))
        removal = compute_thresholds(held_out, [label], _GOOD_LOSS).expected_removal
        rows.append((name, f"{provenance['seeds'][label]:,}", format_percent(recall), format_percent(removal)))
    console.print(build_table(("Class", "Kernels", "Recognised", "Others removed"), rows))
    single_sensor_accuracies = provenance["accuracy_alone"]
    sensor_details = "".join(
        f"; {format_percent(accuracy)} from the {sensor} alone" for sensor, accuracy in single_sensor_accuracies.items()
    )
    lines = [
        (
            "Accuracy",
            f"{format_percent(provenance['accuracy'])}, on kernels that the classifier had not seen{sensor_details}",
        ),
        ("Sorting", f"the last column holds if that class is kept, with good_loss: {_GOOD_LOSS}"),
    ]
    if trace_format := card.trace:
        analysis = trace_format.analysis_config
        bands = f"bands {format_band(analysis.low_band_hz)} and {format_band(analysis.high_band_hz)}"
        lines.append(
            (
                "Traces",
                f"{trace_format.sample_count:,} samples at {format_frequency(trace_format.sample_rate_hz)}, {bands}",
            )
        )
    if image_format := card.image:
        region = (
            "the middle of each kernel" if image_format.kernel_area_px else "full images, which the station cannot use"
        )
        lines.append(("Images", f"{_TEXTURE_TITLES[image_format.texture]} of {region}"))
    tuning = (
        f" with C {provenance['svm']['C']:.3g} and gamma {provenance['svm']['gamma']:.3g}" if provenance["svm"] else ""
    )
    fused = f", fused by CCA and {provenance['fusion']}" if provenance["fusion"] else ""
    lines.append(
        ("Classifier", f"{provenance['classifier'].upper()}{tuning}, on {provenance['dimensions']} dimensions{fused}")
    )
    if (
        single_sensor_accuracies
        and single_sensor_accuracies[best_sensor := max(single_sensor_accuracies, key=single_sensor_accuracies.get)]
        > provenance["accuracy"] + _SIGNIFICANT_ACCURACY_GAIN
    ):
        lines.append(("Caution", f"the {best_sensor} do better alone. Train with --sensors {best_sensor}"))
    if (min_class_size := min(provenance["seeds"])) < _SMALL_CLASS_SIZE:
        lines.append(format_small_class_warning(min_class_size, "kernels"))
    console.print(build_key_value_table(lines))
    print_simulation_notice(simulated=card.simulated)


def print_comparison(cells: Sequence[FusionComparisonCell], class_names: Sequence[str]) -> None:
    """Print the paper's three tables. Within a row, `cells` are in the order of the table's columns."""
    trace_cells, texture_cells, fused_cells = (
        [cell for cell in cells if cell.variant.table_number == table_number] for table_number in (1, 2, 3)
    )
    console.print("\nTable 1. Laser ultrasound alone" + ("" if trace_cells else ": no traces were given."))
    if trace_cells:
        rows = []
        for variant in dict.fromkeys(cell.variant for cell in trace_cells):
            row_cells = [cell for cell in trace_cells if cell.variant == variant]
            classes = variant.format_classes(class_names)
            rows.append((classes, "training", *(format_percent(cell.training_accuracy) for cell in row_cells)))
            rows.append((classes, "test", *(format_percent(cell.test_accuracy) for cell in row_cells)))
        console.print(build_table(("Classes", "Accuracy", *_CLASSIFIER_TITLES), rows))

    if texture_cells:
        _print_texture_table(
            "Table 2. Infrared texture alone", ("Texture", *_CLASSIFIER_TITLES), texture_cells, class_names
        )
    else:
        console.print("Table 2. Infrared texture alone: no images were given.")

    if fused_cells:
        columns = (f"{mode.value}\n{title}" for mode in FusionMode for title in _CLASSIFIER_TITLES)
        _print_texture_table("Table 3. Fused by CCA", ("Ultrasound and", *columns), fused_cells, class_names)
    else:
        console.print("Table 3. Fused by CCA: this needs traces and images.")


def _print_texture_table(
    title: str, header: Sequence[str], cells: Sequence[FusionComparisonCell], class_names: Sequence[str]
) -> None:
    console.print(f"{title}: test accuracy, {cells[0].variant.format_classes(class_names)}")
    rows = []
    for descriptor in TextureDescriptor.ALL.components:
        accuracies = (format_percent(cell.test_accuracy) for cell in cells if cell.variant.texture is descriptor)
        rows.append((_TEXTURE_TITLES[descriptor], *accuracies))
    console.print(build_table(header, rows))
