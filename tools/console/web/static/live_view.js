// The live image, with each seed's verdict.

import { fetchJson } from "./api.js";
import { getElement } from "./dom.js";

const CANVAS_PX = 1200;
const ACCEPTED_COLOR = "#5fe096";
const REJECTED_COLOR = "#f5503a";
let renderedKey = null;

export async function refreshLiveView(isVisible) {
  const snapshot = isVisible
    ? await fetchJson(`picture?after=${renderedKey}`).catch(() => ({ key: null }))
    : { key: null };
  if (snapshot.picture) await drawSnapshot(snapshot);
  renderedKey = snapshot.key;
  getElement("live-view").hidden = !renderedKey;
  getElement("no-live-view").hidden = Boolean(renderedKey);
}

async function drawSnapshot({ picture: imageUrl, size, marks }) {
  const image = Object.assign(new Image(), { src: imageUrl });
  await image.decode();
  const canvas = getElement("live-view");
  const scale = CANVAS_PX / Math.max(...size);
  [canvas.width, canvas.height] = size.map((side) => Math.ceil(side * scale));
  const context = canvas.getContext("2d");
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  context.font = `600 24px ${getComputedStyle(canvas).fontFamily}`;
  for (const { box, rejected_as: label } of marks) {
    const [left, top, right, bottom] = box.map((edge) => edge * scale);
    [context.strokeStyle, context.lineWidth] = label === null ? [ACCEPTED_COLOR, 2.5] : [REJECTED_COLOR, 5];
    context.strokeRect(left, top, right - left, bottom - top);
    if (label !== null) drawLabel(context, label, left - 2.5, top < 32 ? bottom : top - 32);
  }
  const rejectCount = marks.filter((mark) => mark.rejected_as !== null).length;
  canvas.setAttribute("aria-label", `${marks.length - rejectCount} accepted, ${rejectCount} rejected`);
}

function drawLabel(context, label, left, top) {
  const width = context.measureText(label).width + 16;
  const x = Math.max(Math.min(left, context.canvas.width - width), 0);
  context.fillStyle = REJECTED_COLOR;
  context.fillRect(x, top, width, 32);
  context.fillStyle = "#fff";
  context.fillText(label, x + 8, top + 24);
}
