// The list of lots, with their reports.

import { LONG_TIMEOUT_MS, fetchJson } from "./api.js";
import { createElement, formatCount, formatTimestamp, getElement, setText } from "./dom.js";

const INITIAL_LOT_COUNT = 30;

export async function showLots(maxCount = INITIAL_LOT_COUNT) {
  let lots = [];
  try {
    lots = await fetchJson(`lots?last=${maxCount + 1}`, LONG_TIMEOUT_MS);
    setText("lots-note", lots.length ? "" : "There are no lots yet. Starting the machine opens one.");
  } catch (error) {
    setText("lots-note", error.message);
  }
  getElement("lots").replaceChildren(...lots.slice(0, maxCount).map(createLotRow));
  getElement("more-lots").hidden = lots.length <= maxCount;
}

function createLotRow(lot) {
  const createLink = (format, label, attributes) => {
    const href = `api/report.${format}?${new URLSearchParams({ lot: lot.lot })}`;
    return createElement("a", { class: "button", href, "aria-label": `${label} of ${lot.lot}`, ...attributes }, label);
  };
  const details = [formatTimestamp(lot.started), lot.variety.join(", "), `${formatCount(lot.seen)} seeds`, lot.status];
  return createElement(
    "div",
    { class: "row" },
    createElement("div", {}, createElement("b", {}, lot.lot), createElement("small", {}, details.join(" · "))),
    lot.may_be_contaminated && createElement("span", { class: "badge bad" }, "May be contaminated"),
    createLink("html", "Report", { target: "_blank" }),
    createLink("csv", "CSV"),
    createLink("json", "JSON"),
  );
}

getElement("more-lots").addEventListener("click", () => showLots(2 * getElement("lots").children.length));
