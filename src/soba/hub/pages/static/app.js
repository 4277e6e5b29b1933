// Keeps a page up to date by fetching it again, and sends its forms. Without this script the pages
// still work, by reloading.
import { forgetEdits, pauseButtons, updatePage } from "./update.js";

const POLL_MS = 1000;
const HIDDEN_POLL_MS = 5000;
const REQUEST_TIMEOUT_MS = 15000;
const NOTICE_MS = 8000;

const notice = document.getElementById("notice");
const stale = document.getElementById("stale");
let noticeTimer;
let wake = () => {};
let sentForms = 0;

const sleep = (ms) => new Promise((resolve) => setTimeout((wake = resolve), ms));

function say(text, isError = false) {
  clearTimeout(noticeTimer);
  notice.textContent = text;
  notice.classList.toggle("error", isError);
  if (text && !isError) noticeTimer = setTimeout(say, NOTICE_MS, "");
}

function request(address, options) {
  const inputs = [...document.querySelectorAll("[data-state]")];
  const state = new URLSearchParams([["script", 1], ...inputs.map((one) => [one.dataset.state, one.value])]);
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  return fetch(address, { ...options, headers: { "Soba-Page-State": state }, signal });
}

async function refresh() {
  const sentBefore = sentForms;
  const response = await request(location.href);
  if (response.status === 401 || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // A page from before a form's answer would show the old values again.
  if (sentForms === sentBefore) await updatePage(page);
}

async function poll() {
  for (;;) {
    await sleep(document.querySelector("[data-more]") ? 100 : document.hidden ? HIDDEN_POLL_MS : POLL_MS);
    const problem = await refresh().then(() => "", () => "The hub does not answer, so this page may be out of date.");
    if (stale.textContent !== problem) stale.textContent = problem;
  }
}

async function sendInPlace(form, submitter) {
  const body = new URLSearchParams(new FormData(form, submitter));
  form.ariaBusy = "true";
  try {
    const response = await request(form.action, { method: "POST", body });
    if (response.status === 401) return location.reload();
    const isFromHub = response.headers.get("Content-Type")?.startsWith("text/plain");
    say(isFromHub ? await response.text() : `That failed with HTTP ${response.status}.`, !response.ok);
    if (response.ok) forgetEdits(form);
    if (response.ok && "once" in form.dataset) form.dataset.sent = "";
  } catch {
    say("The hub does not answer, so that may not have been done.", true);
  } finally {
    form.ariaBusy = null;
    sentForms += 1;
    wake();
  }
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  const isBlocked = form.ariaBusy || "sent" in form.dataset || form.querySelector("[aria-disabled]") || form.closest(".gone");
  if (isBlocked || "inPlace" in form.dataset) event.preventDefault();
  if (isBlocked) return;
  if ("inPlace" in form.dataset) sendInPlace(form, event.submitter);
  else if (form.method === "post") pauseButtons(form, 3000); // a double click sends it once
});

document.addEventListener("click", async ({ target }) => {
  if (target === notice) say("");
  if (!target.matches("[data-copy]")) return;
  const code = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    say("Copied.");
  } catch {
    getSelection().selectAllChildren(code);
    say("This browser does not let the page copy. The text is selected, for you to copy.");
  }
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && say(""));
document.addEventListener("visibilitychange", () => wake());

// Reloading the page that shows a new key must not create another.
const reloadAddress = document.querySelector("[data-reload-address]")?.dataset.reloadAddress;
if (reloadAddress) history.replaceState(null, "", reloadAddress);

say(notice.textContent);
if (document.querySelector("[data-live]")) poll();
