// Changes the page to match a newer copy of it, without disturbing the person who is using it.
//
//   data-live    an element that is updated
//   data-keep    a placeholder in the newer copy, for an element that stays as it is
//   data-list    a list whose rows must not move under the pointer; with data-single, of one row
//   data-after   a list that leaves out its rows up to this data-seq, as those no longer change
//   data-follow  present while the page should scroll with what is added at its end

const QUESTION_PAUSE_MS = 1000;
const MAX_PRESS_MS = 3000;
const CLIENT_ATTRIBUTES = ["aria-busy", "aria-disabled", "data-sent"];

const edited = new WeakSet(); // the inputs and disclosures that the person has changed
const pauseTimers = new WeakMap();
let hasMouse = false;
let pressEnded = Promise.resolve();

document.addEventListener("input", ({ target }) => edited.add(target));
document.addEventListener("click", ({ target }) => {
  const details = target.closest("summary")?.parentElement;
  if (details) edited.add(details);
});
// On a touch screen, :hover stays on whatever was touched last.
document.addEventListener("pointerover", ({ pointerType }) => (hasMouse = pointerType !== "touch"));
document.addEventListener("pointerdown", () => {
  pressEnded = new Promise((resolve) => {
    const end = () => setTimeout(resolve); // after the click
    for (const name of ["pointerup", "pointercancel"]) document.addEventListener(name, end, { once: true });
    setTimeout(resolve, MAX_PRESS_MS);
  });
});

/** Let a form's inputs follow the server again. */
export function forgetEdits(form) {
  for (const control of form.elements) edited.delete(control);
}

/** Have the buttons in an element do nothing for a while. They keep the focus, unlike disabled ones. */
export function pauseButtons(element, ms) {
  const mark = (value) => element.querySelectorAll("button").forEach((button) => (button.ariaDisabled = value));
  mark("true");
  clearTimeout(pauseTimers.get(element));
  pauseTimers.set(element, setTimeout(mark, ms, null));
}

/** Update the live parts of the page from `page`. */
export async function updatePage(page) {
  await pressEnded;
  const focusPath = ancestorsOf(document.activeElement);
  const question = document.querySelector(".question");
  const follows = isFollowingEnd();
  for (const list of page.querySelectorAll("[data-after]")) restoreSettledRows(list);
  for (const list of page.querySelectorAll("[data-list]")) holdRowsUnderPointer(list);
  for (const part of document.querySelectorAll("[data-live]")) {
    Idiomorph.morph(part, page.getElementById(part.id), { callbacks });
  }
  document.title = page.title;
  if (document.querySelector(".question") !== question) pauseQuestion();
  if (!focusPath[0].isConnected) {
    focusPath.find((one) => one.isConnected && one.tabIndex === -1 && one.hasAttribute("tabindex"))?.focus({ preventScroll: true });
  }
  if (follows) scrollTo(scrollX, document.documentElement.scrollHeight);
}

// A click or a key that was meant for what was there before must not answer a question.
function pauseQuestion() {
  const question = document.querySelector(".question");
  if (question) pauseButtons(question, QUESTION_PAUSE_MS);
}

function ancestorsOf(element) {
  return element ? [element, ...ancestorsOf(element.parentElement)] : [];
}

function isFollowingEnd() {
  const isAtEnd = scrollY + innerHeight >= document.documentElement.scrollHeight - 24;
  const isInUse = !getSelection().isCollapsed || document.querySelector("[data-follow] :is(:focus-visible, summary:hover)");
  return isAtEnd && !isInUse && document.querySelector("[data-follow]") !== null;
}

function placeholderFor(element, page) {
  const placeholder = page.createElement(element.tagName);
  placeholder.id = element.id;
  placeholder.dataset.keep = "";
  return placeholder;
}

function restoreSettledRows(list) {
  const rows = [...(document.getElementById(list.id)?.children ?? [])];
  const settled = rows.filter((row) => Number(row.dataset.seq) <= Number(list.dataset.after));
  list.prepend(...settled.map((row) => placeholderFor(row, list.ownerDocument)));
}

// The row under the pointer, and those above it, keep their places. One that has left the list
// stays until the pointer leaves, marked as gone.
function holdRowsUnderPointer(list) {
  const page = list.ownerDocument;
  const rows = [...(document.getElementById(list.id)?.children ?? [])];
  const hovered = hasMouse ? rows.findIndex((row) => row.matches(":hover") && !row.querySelector("[data-sent]")) : -1;
  const held = rows.slice(0, hovered + 1).map((row) => {
    const fresh = page.getElementById(row.id);
    row.classList.toggle("gone", !fresh);
    return fresh ?? placeholderFor(row, page);
  });
  if (held.length && "single" in list.dataset) list.replaceChildren(...held);
  else list.prepend(...held);
}

// Replaces only the end that differs, so a selection in text that is still arriving survives.
function updateText(node, text) {
  if (node.data === text) return;
  let same = 0;
  while (same < text.length && node.data[same] === text[same]) same += 1;
  node.replaceData(same, node.length - same, text.slice(same));
}

const callbacks = {
  beforeNodeAdded: (node) => !node.hasAttribute?.("data-keep"),
  beforeNodeMorphed(node, fresh) {
    if (node.nodeType === Node.TEXT_NODE) return updateText(node, fresh.data) ?? false;
    const isBeingEdited = node.matches("input, select") && edited.has(node);
    return !(isBeingEdited || fresh.hasAttribute("data-keep") || node.isEqualNode(fresh));
  },
  beforeAttributeUpdated: (name, node) => !(CLIENT_ATTRIBUTES.includes(name) || (name === "open" && edited.has(node))),
};

pauseQuestion();
