// The prediction page: an upload queue, the results grid and the CSV download.

import {
  ClassPicker,
  Dialog,
  RequestError,
  SORT_ORDERS,
  VirtualGrid,
  countClasses,
  createElement,
  describePrediction,
  describeRunnerUp,
  fillSelect,
  formatCount,
  getElement,
  requestJson,
  setText,
} from "./components.js";
import { listenForFiles } from "./file-input.js";
import { ResultStore } from "./result-store.js";

const MAX_CONCURRENT_UPLOADS = 4;
const MAX_BUSY_RETRIES = 60;
const RETRY_DELAY_MS = 1000;
const RENDER_DELAY_MS = 100;
const ORDERS = { "Newest first": (a, b) => b.addedAt - a.addedAt, ...SORT_ORDERS };

const files = new Map(); // By item id. After a reload, files come from the store.
const queue = [];
const details = new Dialog("details");
const classPicker = new ClassPicker();
const grid = new VirtualGrid(getElement("grid"), { describeItem, onClick: showExplanation });
let health, store;
let items = []; // Each has the `state` waiting, done or failed.
let classFilter = "";
let uploadCount = 0;
let renderTimer = null;

const getItemsInState = (state) => items.filter((item) => item.state === state);
const getFamiliarClass = (item) => (item.unfamiliar ? "" : item.proposal);
const showNotice = (text) => setText(getElement("notice"), text);
const warnAboutStorage = () =>
  showNotice("This browser cannot store the results. Download the CSV before you reload or close the page.");

function describeItem(item) {
  const fields = { name: item.name, imageUrl: item.thumbnail };
  if (item.state === "waiting") return { ...fields, title: "Waiting…", state: "pending" };
  if (item.state === "failed") return { ...fields, title: "Failed", state: "failed", lines: [item.error] };
  return { ...fields, ...describePrediction(item, describeRunnerUp(item)) };
}

function render() {
  renderTimer = null;
  const [done, waiting, failed] = ["done", "waiting", "failed"].map(getItemsInState);
  const counts = { waiting, failed, unfamiliar: done.filter((item) => item.unfamiliar) };
  const phrases = Object.entries(counts)
    .filter(([, matches]) => matches.length)
    .map(([word, matches]) => `${formatCount(matches.length)} ${word}`);
  const total = `${formatCount(done.length)} of ${formatCount(items.length)} classified`;
  getElement("status").textContent = items.length ? [total, ...phrases].join(", ") : "";
  getElement("failures").hidden = !failed.length;
  const failureText = `${formatCount(failed.length, "image")} failed. ${failed[0]?.name}: ${failed[0]?.error}`;
  setText(getElement("failure-text"), failed.length ? failureText : "");
  getElement("classes").textContent = classFilter || `All ${formatCount(health.categories.length, "class", "classes")}`;
  getElement("classes").ariaPressed = Boolean(classFilter);
  for (const id of ["grid", "order", "download", "clear"]) getElement(id).hidden = !items.length;
  getElement("empty").hidden = items.length > 0;
  const shown = items.filter((item) => !classFilter || getFamiliarClass(item) === classFilter);
  grid.setItems(shown.sort(ORDERS[getElement("order").value]), { keepPosition: true });
}

function addInputs(inputs, ignoredNames) {
  const ignoredText = `Skipped as not images: ${formatCount(ignoredNames.length, "file")}, such as ${ignoredNames[0]}.`;
  showNotice(ignoredNames.length ? ignoredText : inputs.length ? "" : "No images were found.");
  const usedNames = new Set(items.map((item) => item.name));
  const addedAt = Date.now();
  const added = inputs.map(({ name, file }, index) => {
    let uniqueName = name;
    for (let copy = 2; usedNames.has(uniqueName); copy++) uniqueName = `${name} (${copy})`;
    usedNames.add(uniqueName);
    const id = `${addedAt}-${String(index).padStart(7, "0")}-${Math.random()}`;
    files.set(id, file);
    return { id, addedAt, name: uniqueName };
  });
  items = items.concat(added);
  classFilter = "";
  enqueueItems(added);
  (async () => {
    for (const { id } of added) if (files.get(id)) await store.saveFile(id, files.get(id));
  })().catch(() => showNotice("This browser cannot store all the images. After a reload, add the waiting ones again."));
}

function enqueueItems(queued) {
  for (const item of queued) queue.push(Object.assign(item, { state: "waiting", error: "" }));
  store.saveItems(queued).catch(warnAboutStorage);
  render();
  startUploads();
}

function startUploads() {
  for (; uploadCount < MAX_CONCURRENT_UPLOADS && queue.length; uploadCount++) {
    classifyItem(queue.shift()).finally(() => {
      uploadCount--;
      renderTimer ??= setTimeout(render, RENDER_DELAY_MS);
      startUploads();
    });
  }
}

async function classifyItem(item) {
  let finished = [item];
  try {
    const record = await uploadItem(item, "thumbnail");
    Object.assign(item, {
      state: "done",
      proposal: record.label,
      confidence: record.confidence,
      unfamiliar: record.unfamiliar,
      runnerUp: record.runner_up,
      runnerUpConfidence: record.runner_up_confidence,
      thumbnail: record.thumbnail,
      row: record.row,
    });
  } catch (error) {
    // Without a server, each queued item would only wait for its own timeout.
    if (error.status === 0) finished = finished.concat(queue.splice(0));
    const message = error.message.replace(`${item.name}: `, "");
    for (const failed of finished) Object.assign(failed, { state: "failed", error: message });
  }
  if (items.includes(item)) await store.saveItems(finished).catch(warnAboutStorage);
}

async function uploadItem(item, option) {
  const file = files.get(item.id) ?? (await store.loadFile(item.id).catch(() => null));
  // fetch reports an unreadable file in the same way as an unreachable server.
  if (!(await file?.slice(0, 1).arrayBuffer().catch(() => null))) {
    throw new Error("The browser cannot read this file. Add it again.");
  }
  const body = new FormData();
  body.append("file", file, item.name);
  for (let attempt = 0; ; attempt++) {
    try {
      const record = await requestJson(`predict?${option}=true`, { method: "POST", body });
      if (record.model === health.model) return record;
      throw new RequestError("The server now runs a different model. Download these results, then reload the page.", 0);
    } catch (error) {
      if (error.status !== 503 || attempt === MAX_BUSY_RETRIES) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
  }
}

async function showExplanation(index) {
  grid.moveCursor(index);
  const item = grid.currentItem;
  const content = createElement("div", {}, "Loading the explanation…");
  details.show(item.name, content);
  try {
    content.innerHTML = (await uploadItem(item, "explain")).html; // The server escapes all names in it.
  } catch (error) {
    content.replaceChildren(createElement("p", { class: "error" }, error.message));
  }
}

// The server escapes formulas in the cells that it sends. This covers the cells that are created here.
const escapeFormula = (text) => text.replace(/^(?= *[=+\-@\t\r])/, "'");

function downloadCsv() {
  const rows = items.map((item) => ({
    ...(item.row ?? { label: "", error: escapeFormula(item.error || "Still waiting when this file was downloaded.") }),
    path: escapeFormula(item.name),
  }));
  const columnSet = new Set(["path", ...rows.flatMap(Object.keys)]);
  columnSet.delete("error");
  const columns = [...columnSet, "error"];
  const formatLine = (cells) => `${cells.map((cell) => `"${String(cell ?? "").replaceAll('"', '""')}"`).join(",")}\r\n`;
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))].map(formatLine);
  const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("")], { type: "text/csv" }));
  createElement("a", { href, download: "partnet.csv" }).click();
  const missingCount = items.length - getItemsInState("done").length;
  const missingText = `${formatCount(missingCount, "row")} in the CSV without a class: see its error column.`;
  showNotice(missingCount ? missingText : "");
}

function clearResults() {
  if (!confirm(`Remove all ${formatCount(items.length, "result")} from this page?`)) return;
  items = [];
  queue.length = 0;
  files.clear();
  showNotice("");
  store.clear().catch(warnAboutStorage);
  render();
}

function showClasses() {
  classPicker.show({
    title: "The classes that this model knows",
    counts: countClasses(health.categories, items, getFamiliarClass),
    emptyTitle: "Show all classes",
    onPick(name) {
      classFilter = name;
      render();
      grid.moveCursor(0);
    },
  });
}

async function startPage() {
  health = await requestJson("health");
  store = new ResultStore(health.model);
  items = (await store.loadItems().catch(warnAboutStorage)) ?? [];
  fillSelect(getElement("order"), Object.keys(ORDERS));
  getElement("order").onchange = () => {
    render();
    grid.moveCursor(0);
  };
  getElement("classes").onclick = showClasses;
  getElement("download").onclick = downloadCsv;
  getElement("clear").onclick = clearResults;
  getElement("retry").onclick = () => enqueueItems(getItemsInState("failed"));
  getElement("grid").onkeydown = (event) => {
    const target = grid.getKeyTarget(event.key);
    if (!grid.currentItem || (target === undefined && !["Enter", " "].includes(event.key))) return;
    event.preventDefault();
    if (target === undefined) showExplanation(grid.cursor);
    else grid.moveCursor(target);
  };
  enqueueItems(getItemsInState("waiting"));
}

const started = startPage();
started.catch((error) => showNotice(`${error.message} Reload the page to try again.`));
listenForFiles((...found) => started.then(() => addInputs(...found)));
