"use strict";
// The page can be read without this. It adds the filter, and opens the result that a link points at.
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const search = document.querySelector("input[type=search]");
const boxes = all("#filter input[type=checkbox]");
const results = all(".result");
const words = new Map();

// Not the logs and the fixed wording, or every word would match every failure.
function wordsOf(result) {
  if (!words.has(result)) {
    const parts = all(".title, .about, .cure code, .state, .diagnosis, .crash, .note", result);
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
  for (const link of all("[data-case]")) link.hidden = document.getElementById(link.dataset.case).hidden;
  for (const group of all(".group")) group.hidden = !group.querySelector(":is(.result, [data-case]):not([hidden])");
  const shown = results.filter((result) => !result.hidden).length;
  if (shown < results.length) for (const fold of all(".fold")) fold.open = true;
  document.querySelector("output").value = shown < results.length ? `${shown} of ${results.length} shown` : "";
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.hidden) {
    search.value = "";
    for (const box of boxes) box.checked = true;
    filter();
  }
  for (let fold = target.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  target.scrollIntoView();
}

if (search) {
  search.hidden = false;
  document.getElementById("filter").addEventListener("input", filter);
  addEventListener("click", (event) => event.target.hash && reveal(event.target.hash));
  addEventListener("hashchange", () => reveal(location.hash));
  reveal(location.hash);
}
