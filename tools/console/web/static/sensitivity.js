// The sensitivity dialog. It previews a preset, and changes nothing until Apply is pressed.

import { LONG_TIMEOUT_MS, fetchJson, postCommand } from "./api.js";
import {
  createSvgElement,
  formatLossLimit,
  formatPercent,
  getElement,
  handleSubmit,
  openDialog,
  setText,
} from "./dom.js";

const PLOT = { left: 78, right: 570, top: 16, bottom: 140 };
const MAX_PURITY = 0.9999; // held-out scores cannot support a higher estimate
const slider = getElement("slider");
let presets, activePreset;

const formatPurity = (fraction) =>
  fraction === null
    ? "Unknown"
    : fraction > MAX_PURITY
      ? `>${formatPercent(MAX_PURITY, 2)}`
      : formatPercent(fraction, 2);

export async function openSensitivity() {
  const estimates = await fetchJson("sensitivity", LONG_TIMEOUT_MS);
  presets = estimates.settings;
  activePreset = presets.find((preset) => preset.good_loss === estimates.good_loss);
  const feedNote = estimates.assumed
    ? `This lot's purity is not known yet, so ${formatPercent(estimates.purity_in, 0)} is assumed.`
    : `This lot comes in about ${formatPercent(estimates.purity_in)} pure.`;
  setText("purity-in", `${feedNote} The estimates are from seed that the model was not trained on.`);
  setText("purity-now", `Now ${formatPurity(activePreset.purity)}`);
  setText("loss-now", `Now ${formatPercent(activePreset.expected_loss, 2)}`);
  slider.max = presets.length - 1;
  slider.value = presets.indexOf(activePreset);
  showPreview();
  openDialog("sensitivity-dialog");
}

function showPreview() {
  const selected = presets[slider.value];
  const previousPreset = presets[slider.value - 1];
  const noEffectNote = previousPreset?.expected_loss === selected.expected_loss ? ". Here that changes nothing." : "";
  const description = `Give up at most ${formatLossLimit(selected.good_loss)} of good seed${noEffectNote}`;
  setText("expected-purity", formatPurity(selected.purity));
  setText("expected-loss", formatPercent(selected.expected_loss, 2));
  setText("loss-limit", description);
  slider.setAttribute("aria-valuetext", description);
  getElement("curve").toggleAttribute("hidden", selected.purity === null);
  if (selected.purity !== null) getElement("curve").replaceChildren(...createCurve(selected));
}

function createCurve(selected) {
  const maxLoss = Math.max(...presets.map((preset) => preset.expected_loss), 0.001);
  const minPurity = Math.floor(1000 * Math.min(...presets.map((preset) => preset.purity), 0.999)) / 1000;
  const scaleX = (loss) => PLOT.left + ((PLOT.right - PLOT.left) * loss) / maxLoss;
  const scaleY = (fraction) => PLOT.top + ((PLOT.bottom - PLOT.top) * (1 - fraction)) / (1 - minPurity);
  const createMarker = (preset, kind, r) =>
    createSvgElement("circle", { class: kind, r, cx: scaleX(preset.expected_loss), cy: scaleY(preset.purity) });
  const createLabel = (text, x, y, anchor) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  return [
    ...[minPurity, (1 + minPurity) / 2, 1].flatMap((fraction) => [
      createSvgElement("line", { x1: PLOT.left, x2: PLOT.right, y1: scaleY(fraction), y2: scaleY(fraction) }),
      createLabel(formatPercent(fraction, 2), PLOT.left - 16, scaleY(fraction) + 5, "end"),
    ]),
    ...[0, maxLoss / 2, maxLoss].map((loss) =>
      createLabel(formatPercent(loss, 2), scaleX(loss), PLOT.bottom + 24, "middle"),
    ),
    createLabel(
      "Purity against good seed lost. The ring is the active setting.",
      scaleX(maxLoss / 2),
      PLOT.bottom + 45,
      "middle",
    ),
    createSvgElement("polyline", {
      points: presets.map((preset) => [scaleX(preset.expected_loss), scaleY(preset.purity)]).join(" "),
    }),
    ...presets.map((preset) => createMarker(preset, "preset", 4)),
    createMarker(activePreset, "active", 12),
    createMarker(selected, "selected", 8),
  ];
}

slider.addEventListener("input", showPreview);
handleSubmit(slider.form, () => postCommand("sensitivity", String(presets[slider.value].good_loss)));
