// The machine's state, main buttons and alarms, shown on every page.

import { runCommand } from "./api.js";
import { createElement, getElement, setText } from "./dom.js";

const CLEAN_OUT_DUE_CODE = 25;
const STATES = {
  Execute: ["Sorting", "good", ""],
  Starting: ["Starting", "good", "The belt is coming up to speed."],
  Unholding: ["Resuming", "good", "The belt is coming up to speed."],
  Unsuspending: ["Resuming", "good", "The belt is coming up to speed."],
  Stopping: ["Stopping", "", "The belt is running empty."],
  Completing: ["Finishing", "", "The belt is running empty."],
  Stopped: ["Stopped", "", ""],
  Idle: ["Ready", "", ""],
  Completed: ["Lot finished", "", "Its report is under Reports."],
  Holding: ["Holding", "warn", ""],
  Held: ["Held", "warn", "It may start again by itself."],
  Suspending: ["Waiting", "warn", ""],
  Suspended: ["Waiting", "warn", "It may start again by itself."],
  Aborted: ["Aborted", "bad", "It stays stopped until it is reset."],
};
const TRAY_DRAINING_NOTE = "The seeds on the carrier are being measured and sorted first.";
const TRAY_NOTES = {
  Starting: "",
  Unholding: "",
  Unsuspending: "",
  Stopping: TRAY_DRAINING_NOTE,
  Completing: TRAY_DRAINING_NOTE,
};
const UNAVAILABLE_STATES = {
  connecting: ["Connecting", "", ""],
  "signed-out": ["Signed out", "", ""],
  lost: ["No connection", "bad", "This page cannot reach the machine, which may still be running."],
  silent: ["Not answering", "warn", "The machine is busy, or has hung. Its state is not known."],
  opening: ["Starting up", "", "The devices and the model are being opened."],
  down: ["Not ready", "bad", "It is tried again every few seconds."],
  service: ["In service", "warn", "The belt and the valves may move at any time."],
};
let renderedAlarmsKey;

export function showBanner({ status, absence: unavailable }) {
  const [label, severity, note] = status
    ? (STATES[status.state] ?? [status.state, "", ""])
    : UNAVAILABLE_STATES[unavailable.kind];
  setText("state", label);
  setText("state-note", status?.station === "tray" ? (TRAY_NOTES[status.state] ?? note) : note);
  getElement("banner").className = `card ${severity}`;
  document.title = `${label} · Seedline`;

  const mustReset = status?.state === "Aborted" || Boolean(unavailable?.latched);
  const mayResume = status?.state === "Held" && status.alarms.every((alarm) => alarm.reaction === "warn");
  getElement("reset").hidden = !mustReset;
  getElement("unhold").hidden = !mayResume;
  getElement("start").hidden = mustReset || mayResume;
  getElement("start").disabled = !status?.at_rest;
  // Stop stays enabled while the state is unknown, because the request may still arrive.
  getElement("stop").disabled = status ? status.at_rest : ["opening", "down"].includes(unavailable.kind);
  showAlarms(status?.alarms ?? (unavailable.kind === "down" ? [buildOpenFailureAlarm(unavailable)] : []));
}

function buildOpenFailureAlarm({ reason, latched }) {
  const remedy = latched
    ? "The emergency stop is latched too. Make the machine safe, and reset."
    : "Correct the cause, or calibrate the machine under Service.";
  return { title: "The machine cannot be opened", reaction: "hold", cause: reason, detail: "", remedy };
}

// Cards are reused when only their details change, so a button is not replaced during a tap.
function showAlarms(alarms) {
  const key = JSON.stringify(alarms.map((alarm) => [alarm.code, alarm.remedy]));
  if (key !== renderedAlarmsKey) getElement("alarms").replaceChildren(...alarms.map(createAlarmCard));
  renderedAlarmsKey = key;
  alarms.forEach((alarm, index) => setText(`cause-${index}`, `${alarm.cause} ${alarm.detail}`));
}

function createAlarmCard(alarm, index) {
  const confirmButton =
    alarm.code === CLEAN_OUT_DUE_CODE && createElement("button", { class: "primary" }, "Confirm clean-out");
  if (confirmButton) confirmButton.addEventListener("click", () => runCommand("cleaned"));
  const title = createElement("h2", {}, alarm.title, alarm.code && createElement("small", {}, `Alarm ${alarm.code}`));
  const content = createElement(
    "div",
    {},
    title,
    createElement("p", { id: `cause-${index}` }),
    createElement("b", {}, alarm.remedy),
  );
  const severity = ["warn", "suspend", "pause"].includes(alarm.reaction) ? "warn" : "bad";
  return createElement("div", { class: `card alarm ${severity}` }, content, confirmButton);
}

for (const action of ["start", "stop", "reset", "unhold"]) {
  getElement(action).addEventListener("click", () => runCommand(action));
}
