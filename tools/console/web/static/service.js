// The technician's page: the task menu and the running task.

import { LONG_TIMEOUT_MS, fetchJson, fetchResponse, runCommand } from "./api.js";
import { createElement, formatTimestamp, getElement, setText, showToast } from "./dom.js";
import { addEntry, createMessage } from "./transcript.js";

const DOUBLE_TAP_GUARD_MS = 350;
let received = { key: "", entries: 0, live: "" };
let renderedQuestionKey, renderedResultKey, latestReport;
let dismissedKey = sessionStorage.getItem("dismissed");

export function showService({ status, absence: unavailable }) {
  let blockedReason = "";
  if (status && !status.serviceable) blockedReason = "Service needs the machine to be run by seedline serve.";
  else if (status && !status.at_rest) blockedReason = "Stop the machine first.";
  setText("service-note", blockedReason);
  const canStartTask = status ? !blockedReason : unavailable.kind === "down";
  for (const button of document.querySelectorAll("[data-task]")) button.disabled = !canStartTask;
  getElement("task-progress").inert = unavailable?.kind === "lost";
}

export async function refreshTask() {
  let task;
  try {
    if (!getElement("steps").firstChild) showSteps(await fetchJson("service/steps"));
    task = await fetchJson(`service/task?${new URLSearchParams(received)}`);
    const report = task?.ending?.report ?? null;
    if (report !== latestReport) showReports(await fetchJson("service/reports"));
    latestReport = report;
  } catch {
    return; // the banner shows the cause
  }
  if (task) showTask(task);
  getElement("task").hidden = !task || task.key === dismissedKey;
  getElement("menu").hidden = !getElement("task").hidden;
}

function showSteps(steps) {
  const createRow = ({ name, title, purpose }) => {
    const button = createElement(
      "button",
      { "data-task": "calibrate", value: name, disabled: true, "aria-label": `Run ${title}` },
      "Run alone",
    );
    return createElement(
      "div",
      { class: "row" },
      createElement("div", {}, createElement("b", {}, title), createElement("small", {}, purpose)),
      button,
    );
  };
  getElement("steps").replaceChildren(...steps.map(createRow));
}

function showTask(task) {
  if (task.first === 0) getElement("entries").replaceChildren();
  task.entries.forEach(addEntry);
  if (task.live) getElement("live").replaceChildren(...(task.live.note ? createMessage(task.live.note) : []));
  received = { key: task.key, entries: task.first + task.entries.length, live: task.live?.number ?? received.live };
  setText("task-title", task.title);
  getElement("cancel").hidden = Boolean(task.ending);
  getElement("dismiss").hidden = !task.ending;

  const questionKey = `${task.key} ${task.question?.number} ${Boolean(task.ending)}`;
  if (questionKey !== renderedQuestionKey) showQuestion(task);
  renderedQuestionKey = questionKey;
  // While the machine moves, the latest message tells the technician what to observe.
  const latest = task.entries.at(-1);
  if (latest && getElement("working"))
    setText("working", latest.kind === "note" && !latest.figures.length ? latest.text : "Working…");
  const resultKey = task.ending && task.key;
  if (resultKey !== renderedResultKey) showResult(task.ending);
  renderedResultKey = resultKey;
}

function showQuestion({ question, ending: result }) {
  const form = getElement("question");
  form.dataset.number = question?.number ?? "";
  if (!question) return form.replaceChildren(...(result ? [] : [createElement("p", { id: "working" }, "Working…")]));
  const { text, options, bounds, whole: isInteger, suggestion } = question;
  if (options.length) {
    const createButton = (option, index) =>
      createElement("button", { value: index, class: index === suggestion && "primary" }, option);
    form.replaceChildren(
      createElement("p", {}, text),
      createElement("div", { class: "buttons" }, ...options.map(createButton)),
    );
  } else {
    const inputmode = bounds[0] >= 0 && (isInteger ? "numeric" : "decimal"); // those keypads have no minus
    const limits = { min: bounds[0], max: bounds[1], step: isInteger ? 1 : "any", inputmode };
    const input = createElement("input", { type: "number", required: true, value: suggestion ?? "", ...limits });
    form.replaceChildren(
      createElement("label", {}, text, input),
      createElement("div", { class: "buttons" }, createElement("button", { class: "primary" }, "Continue")),
    );
  }
  // The answer may start the belt, so a double tap on the previous question must not submit it.
  const buttons = [...form.querySelectorAll("button")];
  buttons.forEach((button) => (button.disabled = true));
  setTimeout(() => {
    buttons.forEach((button) => (button.disabled = false));
    (form.querySelector("input") ?? buttons[suggestion] ?? buttons[0]).focus();
  }, DOUBLE_TAP_GUARD_MS);
  form.querySelector("input")?.select();
}

function showResult(result) {
  const report = result?.report && createReportLink(result.report, "Service report");
  getElement("task-result").className = result?.kind ?? "";
  getElement("task-result").replaceChildren(...[result && createElement("p", {}, result.text), report].filter(Boolean));
}

function createReportLink(name, label) {
  return createElement(
    "a",
    { class: "button", href: `api/service/reports/${encodeURIComponent(name)}`, target: "_blank" },
    label,
  );
}

function showReports(names) {
  const createRow = (name) => {
    const [, day, hour, minute, kind = name] = name.match(/^(.{10})-(..)(..)..-(.*)\.html$/) ?? [];
    const title = kind[0].toUpperCase() + kind.slice(1).replaceAll("-", " ");
    const content = createElement(
      "div",
      {},
      createElement("b", {}, title),
      day && createElement("small", {}, formatTimestamp(`${day}T${hour}:${minute}`)),
    );
    return createElement("div", { class: "row" }, content, createReportLink(name, "Open"));
  };
  getElement("service-reports").replaceChildren(...names.map(createRow));
}

async function downloadTarget() {
  const href = URL.createObjectURL(await (await fetchResponse("service/target.pdf", LONG_TIMEOUT_MS)).blob());
  createElement("a", { href, download: "target.pdf" }).click();
}

getElement("question").addEventListener("submit", (event) => {
  event.preventDefault();
  const value = event.target.querySelector("input")?.value ?? event.submitter.value;
  runCommand("answer", `${event.target.dataset.number} ${value}`);
});
getElement("menu").addEventListener(
  "click",
  ({ target }) => target.dataset.task && runCommand(target.dataset.task, target.value),
);
getElement("question").addEventListener(
  "keydown",
  (event) => event.repeat && event.key === "Enter" && event.preventDefault(),
);
getElement("cancel").addEventListener("click", () => runCommand("cancel"));
getElement("dismiss").addEventListener("click", () =>
  sessionStorage.setItem("dismissed", (dismissedKey = received.key)),
);
getElement("target").addEventListener("click", () =>
  downloadTarget().catch((error) => showToast(error.message, "bad")),
);
