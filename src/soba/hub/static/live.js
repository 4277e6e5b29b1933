// Keeps the parts marked data-live up to date, by fetching the page again. Without this script
// the pages still work, by reloading.
const parts = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));
const questions = document.querySelector('[data-live="questions"]');
let pauseTimer;

// A click that was aimed at what was there before must not answer a question.
function pauseButtons() {
  const disable = (on) => questions.querySelectorAll("button").forEach((button) => (button.disabled = on));
  disable(true);
  clearTimeout(pauseTimer);
  pauseTimer = setTimeout(disable, 1000, false);
}

// A card that stays keeps what was typed in it. A resolved one keeps its place while the pointer
// is on the list, so that no other slides under the pointer.
function updateQuestions(page, fresh) {
  const resolved = [...questions.children].filter((card) => (card.inert = !page.getElementById(card.id)));
  const removed = questions.matches(":hover") ? [] : resolved;
  const added = [...fresh.children].filter((card) => !document.getElementById(card.id));
  removed.forEach((card) => card.remove());
  questions.append(...added);
  if (removed.length || added.length) pauseButtons();
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
  if (response.status === 401 || response.status === 404) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const [part, shown] of parts) {
    const fresh = page.querySelector(`[data-live="${part.dataset.live}"]`);
    if (fresh && part === questions) {
      updateQuestions(page, fresh);
    } else if (fresh && fresh.innerHTML !== shown) {
      parts.set(part, fresh.innerHTML);
      for (const open of part.querySelectorAll("details[open]")) page.getElementById(open.id)?.setAttribute("open", "");
      part.replaceChildren(...fresh.childNodes);
    }
  }
}

async function poll() {
  if (!document.hidden) document.getElementById("stale").hidden = await refresh().then(() => true, () => false);
  setTimeout(poll, 1000);
}

if (questions) pauseButtons();
if (parts.size) setTimeout(poll, 300);

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});
