"use strict";
const $ = (selector, within = document) => within.querySelector(selector);
const { id, problem, classes, joiner, noLabel, items } = JSON.parse($("#data").textContent);
const cards = [...document.querySelectorAll(".gallery figure")];
const viewer = $("#viewer"), form = $("form", viewer), storageKey = `onward-review-${id}`;
// A label for each path, blank to drop the image. An image may have a card in several sections.
let decisions = new Map(), isDownloaded = true, current = 0;

// A browser may refuse storage. The warning on leaving still guards the decisions then.
function restore() {
  try {
    const stored = JSON.parse(localStorage.getItem(storageKey));
    if (stored) [decisions, isDownloaded] = [new Map(stored.decisions), stored.isDownloaded];
  } catch {}
  draw();
}

function store() {
  try {
    localStorage.setItem(storageKey, JSON.stringify({ decisions: [...decisions], isDownloaded }));
  } catch {}
  draw();
}

function draw() {
  cards.forEach((card, number) => mark(card, items[number]));
  if (viewer.open) mark(viewer, items[current]);
  const unsaved = decisions.size && !isDownloaded ? ", not downloaded yet" : "";
  $("#progress").textContent = `${decisions.size} decided${unsaved}`;
  $("#download").disabled = !decisions.size;
}

function mark(element, item) {
  const label = decisions.get(item.path);
  const state = label === undefined ? "" : !label ? "dropped" : label === item.label ? "kept" : "relabelled";
  element.dataset.state = state;
  $("output", element).textContent = state === "relabelled" ? `now ${label}` : state;
  $("[value=accept]", element).hidden = !item.suggested;
  $("[value=undo]", element).hidden = !state;
}

function decide(number, label) {
  if (label === undefined) decisions.delete(items[number].path);
  else decisions.set(items[number].path, label);
  isDownloaded = false;
  store();
  if (viewer.open && label !== undefined) enlarge(number + 1);
}

function enlarge(number) {
  if (!cards[number]) return viewer.close();
  current = number;
  const { src, alt } = $("img", cards[number]), item = items[number];
  Object.assign($("img", viewer), { src, alt });
  $("#about").replaceChildren($(".about", cards[number]).cloneNode(true));
  $("#place").textContent = `${number + 1} of ${cards.length}`;
  const label = decisions.get(item.path) || item.label;
  for (const field of form.querySelectorAll("input, select")) {
    if (field.type === "checkbox") field.checked = label.split(joiner).includes(field.value);
    else field.value = label;
  }
  if (!viewer.open) viewer.showModal();
  mark(viewer, item);
}

function download() {
  // As in the other tables, an apostrophe keeps a spreadsheet from running text as a formula.
  const asText = text => (/^\s*[-+=@]|^[\t\r\n]/.test(text) ? `'${text}` : text);
  const quoted = text => `"${text.replaceAll('"', '""')}"`;
  const rows = [...decisions].map(([path, label]) =>
    [asText(path), problem === "regression" ? label : asText(label)].map(quoted).join(","));
  const table = new Blob(["\ufeff", ["path,label", ...rows, ""].join("\r\n")], { type: "text/csv" });
  const link = { href: URL.createObjectURL(table), download: "corrections.csv" };
  Object.assign(document.createElement("a"), link).click();
  isDownloaded = true;
  store();
}

for (const name of classes) {
  if (problem === "multiclass") $("select", form).add(new Option(name, name));
  else {
    const choice = $("#choices").appendChild(document.createElement("label"));
    choice.append(Object.assign(document.createElement("input"), { type: "checkbox", name: "label", value: name }), name);
  }
}

form.addEventListener("submit", event => {
  event.preventDefault();
  const label = new FormData(form).getAll("label").join(joiner);
  decide(current, label || noLabel);
});

document.addEventListener("click", ({ target }) => {
  const card = target.closest(".gallery figure"), number = card ? cards.indexOf(card) : current;
  const actions = {
    enlarge: () => enlarge(number),
    previous: () => enlarge(number - 1),
    next: () => enlarge(number + 1),
    close: () => viewer.close(),
    keep: () => decide(number, items[number].label),
    accept: () => decide(number, items[number].suggested),
    drop: () => decide(number, ""),
    undo: () => decide(number, undefined),
    download,
  };
  actions[target.closest("button")?.value]?.();
});

viewer.addEventListener("keydown", ({ key, target }) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (step && !form.contains(target)) enlarge(current + step);
});

addEventListener("storage", restore); // the same page in another tab
addEventListener("beforeunload", event => {
  if (decisions.size && !isDownloaded) event.preventDefault();
});
restore();
