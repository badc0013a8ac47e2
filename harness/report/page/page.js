"use strict";
// The page can be read without this. It adds the filter and the Copy buttons, and keeps the address on the open case.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const search = document.querySelector("input[type=search]");
const boxes = all("#filter input[type=checkbox]");
const results = all(".result");
const words = new Map();
const targetOf = (hash) => document.getElementById(hash.slice(1));

// Not the logs and the fixed wording, or every word would match every failure.
function wordsOf(result) {
  if (!words.has(result)) {
    const parts = all(".title, .about, .reason, .cure code, .without, .state, .diagnosis, .crash, .note", result);
    words.set(result, parts.map((part) => part.textContent).join(" ").toLowerCase());
  }
  return words.get(result);
}

function filter() {
  const wanted = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const verdicts = boxes.filter((box) => box.checked).map((box) => box.value);
  for (const result of results) {
    const isMatch = wanted.every((word) => wordsOf(result).includes(word));
    result.hidden = !(isMatch && verdicts.includes(result.dataset.verdict));
  }
  for (const link of all("[data-case]")) link.hidden = targetOf(link.hash).hidden;
  for (const group of all(".group")) group.hidden = !group.querySelector(":is(.result, [data-case]):not([hidden])");
  const shown = results.filter((result) => !result.hidden).length;
  if (shown < results.length) for (const fold of all(".fold")) fold.open = true;
  document.querySelector("output").value = shown < results.length ? `${shown} of ${results.length} shown` : "";
}

// Returns whether anything had to be opened. It does not scroll: the browser must first note where the reader was.
function reveal(target) {
  if (!target) return false;
  let wasOutOfSight = target.hidden;
  if (target.hidden) {
    search.value = "";
    for (const box of boxes) box.checked = true;
    filter();
  }
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) {
    wasOutOfSight ||= !fold.open;
    fold.open = true;
  }
  return wasOutOfSight;
}

// The :target selector does not follow replaceState.
function markCurrent() {
  for (const result of all(".current")) result.classList.remove("current");
  targetOf(location.hash)?.classList.add("current");
}

function followAddress() {
  const target = targetOf(location.hash);
  if (reveal(target)) target.scrollIntoView();
  markCurrent();
}

// It replaces the address, so that Back does not have to step through every case that was opened.
function nameInAddress(result) {
  const isOpening = !result.open;
  if (isOpening) history.replaceState(null, "", `#${result.id}`);
  else if (targetOf(location.hash) === result) history.replaceState(null, "", location.href.split("#")[0]);
  markCurrent();
}

async function copy(button) {
  const command = button.nextElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no navigator.clipboard.
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected: copy it by hand";
  }
  button.addEventListener("blur", () => (button.textContent = "Copy"), { once: true });
}

function clicked({ target }) {
  const summary = target.closest(".result > summary");
  if (summary) nameInAddress(summary.parentElement);
  else if (target.matches(".replay button")) copy(target);
  else if (target.hash) reveal(targetOf(target.hash));
}

if (search) {
  for (const control of [search, ...all(".replay button")]) control.hidden = false;
  document.getElementById("filter").addEventListener("input", filter);
  document.body.addEventListener("click", clicked);
  addEventListener("hashchange", followAddress);
  followAddress();
}
