// A service task's transcript: one collapsible section for each step, the latest first.

import { createElement, getElement } from "./dom.js";

const createImages = (urls) => urls.map((src) => createElement("img", { src, alt: "What was measured" }));

export function createMessage({ text, figures }) {
  return [/^@@ /m.test(text) ? createDiff(text) : createElement("p", {}, text), ...createImages(figures)];
}

export function addEntry(entry) {
  const entries = getElement("entries");
  const section = entries.firstChild?.matches("details") && entries.firstChild;
  if (entry.kind === "step") {
    if (section) section.open = false;
    entries.prepend(
      createElement(
        "details",
        { open: true },
        createElement("summary", {}, entry.title),
        createElement("small", {}, entry.purpose),
      ),
    );
  } else if (entry.kind === "result" && section) {
    const [severity, label] = entry.passed ? ["passed", "Passed"] : ["failed", "Failed"];
    section.firstChild.append(createElement("span", { class: `badge ${severity}` }, label));
    section.children[1].after(...entry.checks.map(createCheckRow), ...createImages(entry.figures));
  } else if (entry.kind === "result") {
    entries.prepend(createElement("div", {}, ...entry.checks.map(createCheckRow), ...createImages(entry.figures)));
  } else if (section && !section.querySelector(".badge")) {
    section.children[1].after(...createMessage(entry));
  } else {
    entries.prepend(createElement("div", { class: "standalone-message" }, ...createMessage(entry)));
  }
}

function createCheckRow({ what: quantity, measured, tolerance, passed, advice: remedy }) {
  const mark = createElement("span", { role: "img", "aria-label": passed ? "Passed" : "Failed" }, passed ? "✓" : "✕");
  const value = createElement(
    "span",
    {},
    createElement("b", {}, measured),
    createElement("small", {}, `Expected: ${tolerance}`),
  );
  return createElement(
    "div",
    { class: `check ${passed ? "passed" : "failed"}` },
    mark,
    createElement("span", {}, quantity),
    value,
    !passed && createElement("p", {}, remedy),
  );
}

function createDiff(text) {
  const severities = { "+": "good", "-": "bad" };
  return createElement(
    "pre",
    {},
    ...text
      .trimEnd()
      .split("\n")
      .map((line) => createElement("span", { class: severities[line[0]] ?? false }, line)),
  );
}
