// HTTP client for the console's API.

import { showToast } from "./dom.js";

const TIMEOUT_MS = 4000;
export const LONG_TIMEOUT_MS = 60000;

class HttpError extends Error {
  constructor(text, status) {
    super(text);
    this.status = status;
  }
}

export async function fetchResponse(path, timeoutMs = TIMEOUT_MS) {
  let response;
  try {
    response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(timeoutMs) });
  } catch {
    throw new Error("The machine cannot be reached.");
  }
  if (!response.ok) throw new HttpError((await response.json()).text, response.status);
  return response;
}

export const fetchJson = async (path, timeoutMs) => (await fetchResponse(path, timeoutMs)).json();

export async function postJson(path, body) {
  const headers = { "Content-Type": "application/json", "X-Seedline": "1" };
  try {
    return await (await fetch(`api/${path}`, { method: "POST", headers, body: JSON.stringify(body) })).json();
  } catch {
    return { done: false, text: "The machine did not respond, so the command may or may not have been executed." };
  }
}

export const postCommand = (action, value) => postJson("command", { action, value });

export async function runCommand(action, value) {
  const reply = await postCommand(action, value);
  showToast(reply.text, reply.done ? "" : "bad");
  return reply.done;
}

// Waits for each call before the next, so requests do not queue up on a slow network.
export async function pollForever(intervalMs, callback) {
  for (;;) {
    await callback().catch(reportError);
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}
