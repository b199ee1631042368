// Entry point: sign-in, page navigation and polling.

import { fetchJson, pollForever, postJson } from "./api.js";
import { showBanner } from "./banner.js";
import { getElement, handleSubmit, setText } from "./dom.js";
import { refreshLiveView } from "./live_view.js";
import { showLots } from "./reports.js";
import { refreshTask, showService } from "./service.js";
import { showSorting } from "./sorting.js";

const STATE_INTERVAL_MS = 400;
const LIVE_VIEW_INTERVAL_MS = 200;
const PAGES = ["sort", "reports", "service"];
let page;
let state = {};
let signedIn = false;

function selectPage() {
  page = PAGES.find((name) => location.hash === `#${name}`) ?? PAGES[0];
  for (const name of PAGES) {
    getElement(name).hidden = name !== page;
    const link = document.querySelector(`nav [href="#${name}"]`);
    if (name === page) link.setAttribute("aria-current", "page");
    else link.removeAttribute("aria-current");
  }
  if (page === "reports") showLots();
}

function renderState(nextState) {
  state = nextState;
  if (state.machine) setText("machine", state.machine);
  showBanner(state);
  showSorting(state.status);
  showService(state);
}

async function refreshState() {
  let nextState;
  try {
    nextState = await fetchJson("state");
    if (!signedIn && page === "reports") showLots();
    signedIn = true;
  } catch (error) {
    nextState = { absence: { kind: error.status === 401 ? "signed-out" : "lost" } };
    signedIn = false;
  }
  const needsSignIn = nextState.absence?.kind === "signed-out";
  getElement("sign-in").hidden = !needsSignIn;
  document.querySelector("main").hidden = needsSignIn;
  renderState(nextState);
}

handleSubmit(getElement("sign-in"), async () => {
  const reply = await postJson("sign-in", { token: getElement("token").value, name: getElement("name").value });
  getElement("token").value = "";
  return reply;
});
for (const button of document.querySelectorAll("[data-close]")) {
  button.addEventListener("click", () => button.closest("dialog").close());
}
addEventListener("hashchange", selectPage);
// A sleeping tablet stops polling, and must not show a stale state when it wakes.
document.addEventListener("visibilitychange", () => renderState({ absence: { kind: "connecting" } }));

selectPage();
pollForever(STATE_INTERVAL_MS, refreshState);
pollForever(LIVE_VIEW_INTERVAL_MS, () => refreshLiveView(page === "sort" && !document.hidden && Boolean(state.status)));
pollForever(LIVE_VIEW_INTERVAL_MS, async () => signedIn && page === "service" && refreshTask());
