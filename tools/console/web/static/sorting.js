// The operator's page: statistics, lanes, the lot and the recipe.

import { LONG_TIMEOUT_MS, fetchJson, postCommand, runCommand } from "./api.js";
import {
  createElement,
  formatCount,
  formatLossLimit,
  formatPercent,
  getElement,
  handleSubmit,
  openDialog,
  setText,
  showToast,
} from "./dom.js";
import { openSensitivity } from "./sensitivity.js";

const PLACEHOLDER = "–";
const MIN_LANE_SEED_COUNT = 20;
const LANE_UNLIKE_CODE = 22;
let lastRecipe;

export function showSorting(status) {
  getElement("sort").classList.toggle("stale", !status);
  if (status) document.body.dataset.station = status.station;
  showStatistics(status);
  showJob(status);
  showLanes(
    status?.lanes ?? [],
    status?.alarms.some((alarm) => alarm.code === LANE_UNLIKE_CODE),
  );
}

function showStatistics(status) {
  const feeding = status?.state === "Execute";
  const seeds = status?.lot && status.lot_seeds;
  setStatistic(
    "rate",
    feeding && (status.station === "tray" ? status.seeds_per_s.toFixed(2) : formatCount(status.seeds_per_s)),
  );
  setStatistic("reject-fraction", feeding && formatPercent(status.reject_share));
  setStatistic("accepted", seeds && formatCount(seeds.accepted));
  setStatistic("ejected", seeds && formatCount(seeds.ejected));
  setText("belt", status?.belt_mm_s ? `Belt at ${formatCount(status.belt_mm_s)} mm/s` : (status?.activity ?? ""));
  setText("correction", status?.correction_text ? `Color correction: ${status.correction_text}` : "");
  setText("feed", feeding && status.feed_rate < 1 ? `Feeder slowed to ${formatPercent(status.feed_rate, 0)}` : "");
  setText("seen", seeds ? `of ${formatCount(seeds.accepted + seeds.ejected + seeds.missed)} seen` : "");
  const uninspected =
    seeds && status.lot_blind_s ? `, uninspected ${Math.max(status.lot_blind_s, 0.1).toFixed(1)} s` : "";
  setText("missed", seeds ? `${formatCount(seeds.missed)} missed${uninspected}` : "");
  getElement("missed").className = seeds?.missed || uninspected ? "bad" : "";
}

function setStatistic(id, text) {
  setText(id, text || PLACEHOLDER);
  getElement(id).style.setProperty("--character-count", Math.max(getElement(id).textContent.length, 6));
}

function showJob(status) {
  setText("lot", status ? (status.lot ?? "None open") : PLACEHOLDER);
  setText("recipe", status?.recipe ?? PLACEHOLDER);
  setText("good-loss", status ? `Up to ${formatLossLimit(status.good_loss)} loss` : PLACEHOLDER);
  getElement("change-lot").disabled = getElement("change-recipe").disabled = !status?.at_rest;
  getElement("adjust").disabled = getElement("record").disabled = !status;
  getElement("complete").disabled = !status?.lot;
  if (status && status.recipe !== lastRecipe) {
    lastRecipe = status.recipe;
    getElement("sensitivity-dialog").close(); // its estimates belong to the previous recipe
  }
}

function showLanes(lanes, hasOutlier) {
  const fractions = lanes.map(([accepted, rejected]) =>
    accepted + rejected < MIN_LANE_SEED_COUNT ? null : rejected / (accepted + rejected),
  );
  const sortedFractions = fractions.filter((fraction) => fraction !== null).sort((a, b) => a - b);
  const median = sortedFractions[sortedFractions.length >> 1];
  const axisMax = Math.max(...sortedFractions, 1.6 * (median ?? 0), 0.01);
  const maxDeviation = Math.max(...sortedFractions.map((fraction) => Math.abs(fraction - median)));
  const labelStep = Math.ceil(lanes.length / 12);
  setText(
    "lanes-note",
    sortedFractions.length
      ? `${formatPercent(sortedFractions[0], 0)} to ${formatPercent(sortedFractions.at(-1), 0)}`
      : "",
  );
  if (getElement("lanes").children.length !== lanes.length) {
    const createLabel = (lane) => lane % labelStep === 0 && createElement("small", {}, String(lane));
    getElement("lanes").replaceChildren(
      ...lanes.map((_, lane) =>
        createElement("div", { class: "lane", role: "listitem" }, createElement("i"), createLabel(lane)),
      ),
    );
  }
  fractions.forEach((fraction, lane) => {
    const column = getElement("lanes").children[lane];
    column.title = `Lane ${lane}: ${fraction === null ? "too few seeds" : formatPercent(fraction)}`;
    column.classList.toggle(
      "warn",
      Boolean(hasOutlier) && fraction !== null && Math.abs(fraction - median) === maxDeviation,
    );
    column.firstChild.style.height = formatPercent(fraction / axisMax);
  });
}

async function openRecipes() {
  const choices = (await fetchJson("recipes", LONG_TIMEOUT_MS)).map(
    ({ key, accept, problem: error, in_force: isActive }) => {
      const radio = createElement("input", {
        type: "radio",
        name: "recipe",
        value: key,
        required: true,
        checked: isActive,
        disabled: Boolean(error),
      });
      return createElement(
        "label",
        {},
        radio,
        createElement("div", {}, key, createElement("small", {}, error || `Keeps ${accept.join(", ")}`)),
      );
    },
  );
  getElement("recipes").replaceChildren(...choices);
  openDialog("recipe-dialog");
}

getElement("change-lot").addEventListener("click", () => {
  getElement("lot-name").value = "";
  openDialog("lot-dialog");
});
for (const [id, showDialog] of [
  ["change-recipe", openRecipes],
  ["adjust", openSensitivity],
]) {
  getElement(id).addEventListener("click", () => showDialog().catch((error) => showToast(error.message, "bad")));
}
for (const action of ["complete", "record"]) getElement(action).addEventListener("click", () => runCommand(action));
handleSubmit(getElement("lot-name").form, () => postCommand("lot", getElement("lot-name").value));
handleSubmit(getElement("recipes").closest("form"), () =>
  postCommand("recipe", getElement("recipes").querySelector(":checked")?.value),
);
