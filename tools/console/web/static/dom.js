// DOM construction and formatting. Text always becomes a text node, so a name is never parsed as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

// Skips unchanged text, which a screen reader would otherwise announce again.
export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

export const formatCount = (number) => Math.round(number).toLocaleString("en");
export const formatPercent = (fraction, decimals = 1) => `${(100 * fraction).toFixed(decimals)}%`;
export const formatLossLimit = (fraction) => `${Number((100 * fraction).toPrecision(3))}%`;
export const formatTimestamp = (date) => new Date(date).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

const TOAST_DURATION_MS = 7000;
let toastTimer;

export function showToast(text, severity = "") {
  Object.assign(getElement("toast"), { textContent: text, className: severity, hidden: !text });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (getElement("toast").hidden = true), TOAST_DURATION_MS);
}

// `sendRequest` resolves to the machine's reply. An error is shown in the form, which then stays open.
export function handleSubmit(form, sendRequest) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = form.querySelector(".primary");
    button.disabled = true;
    const reply = await sendRequest();
    button.disabled = false;
    form.querySelector(".error-message").textContent = reply.done ? "" : reply.text;
    if (reply.done) form.closest("dialog")?.close();
  });
}

export function openDialog(id) {
  getElement(id).querySelector(".error-message").textContent = "";
  getElement(id).showModal();
}
