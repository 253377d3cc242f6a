// The review page: its views, the selection, and the commands that label images.

import {
  ClassPicker,
  Dialog,
  SORT_ORDERS,
  VirtualGrid,
  countClasses,
  createElement,
  fillSelect,
  formatCount,
  getClassName,
  getElement,
  requestJson,
  setText,
} from "./components.js";
import { Outbox } from "./outbox.js";
import {
  CONFIDENCE_FILTERS,
  STATUS_FILTERS,
  createLargeView,
  describeItem,
  getAcceptedClass,
  getAlternativeClass,
  getImageUrl,
  summarizeItem,
} from "./review-items.js";

const POLL_INTERVAL_MS = 2000;
const MAX_UNCONFIRMED_CHANGES = 100;
const MAX_PICKER_IMAGES = 3;
const MAX_ENLARGED_ITEMS = 6;
const FILTER_IDS = ["status-filter", "class-filter", "confidence-filter", "order"];

const items = new Map();
const selection = new Set();
const undoStack = [];
const classPicker = new ClassPicker();
const helpDialog = new Dialog("help-dialog");
const largeView = new Dialog("large-view");
const largeViewFooter = largeView.element.appendChild(createElement("footer"));
const grid = new VirtualGrid(getElement("grid"), {
  describeItem: (item) => describeItem(item, session.runId),
  isSelected: (item) => selection.has(item),
  onClick: handleClick,
});
let session, outbox; // `session` is the server's state, without the items.
let view = { name: "", isGroup: false, isLoading: true };
let classFilter = "";
let connectionError = null;
let isRenderScheduled = false;

const isDecided = (item) => Boolean(item.label || item.skipped);
const showNotice = (text) => setText(getElement("notice"), text);

/** Returns the items that a command applies to. The large view shows one item, so it ignores the selection. */
function getTargets() {
  if (selection.size && !largeView.element.open) return [...selection];
  return grid.currentItem ? [grid.currentItem] : [];
}

// Synchronization

/** Copies the server's records into `items`, except for decisions that the server has not received yet. */
function mergeRecords(records) {
  const merged = records.map((record) => {
    if (!items.has(record.id)) items.set(record.id, record);
    return Object.assign(items.get(record.id), record);
  });
  for (const { id, label, skipped } of outbox.changes) Object.assign(items.get(id) ?? {}, { label, skipped });
  return merged;
}

async function loadState() {
  const { items: records, ...state } = await requestJson("api/state");
  if (session && state.fileId !== session.fileId) return location.reload(); // Unsent changes stay in storage.
  session = state;
  outbox ??= new Outbox(session.fileId, handleSaveResult);
  const currentIds = new Set(mergeRecords(records).map((item) => item.id));
  for (const id of items.keys()) if (!currentIds.has(id)) items.delete(id);
}

/** Fetches the decisions of other tabs and the edits of other programs. */
async function pollChanges() {
  try {
    const savedCount = session.savedCount;
    const { runId, revision, items: records } = await requestJson(`api/changes/${session.revision}`);
    connectionError = null;
    if (runId !== session.runId) await showView(view.name, { reloadState: true });
    else if (savedCount === session.savedCount) {
      // Otherwise the response may predate that save. Proposals stay as displayed, so a key accepts what was seen.
      mergeRecords(records.filter(({ id }) => items.has(id)).map(({ id, label, skipped }) => ({ id, label, skipped })));
      session.revision = revision;
    }
    if (view.hasFailed) await showView(view.name);
  } catch (error) {
    connectionError = error;
  }
  render();
  setTimeout(pollChanges, POLL_INTERVAL_MS);
}

function handleSaveResult(response) {
  if (response) {
    session.savedCount = (session.savedCount ?? 0) + 1;
    connectionError = null;
    const [conflict] = mergeRecords(response.conflicts);
    const [invalid] = mergeRecords(response.invalid);
    if (invalid) {
      showNotice(`Not saved for ${invalid.name}: a label cannot be blank, or a spreadsheet error such as #N/A.`);
    } else if (conflict) {
      const count = formatCount(response.conflicts.length, "image");
      showNotice(
        `Not applied to ${count} that another tab or program had changed: ` +
          `${conflict.name} is now ${conflict.label || "unlabelled"}. Decide again to replace that.`,
      );
    } else if (response.unknownCount) {
      showNotice(`Not saved: ${formatCount(response.unknownCount, "decision")} on images that this review lacks.`);
    }
  }
  render();
}

// Views

async function showView(name, { reloadState = false } = {}) {
  const requested = (view = { name, isGroup: false, isLoading: true });
  selection.clear();
  grid.setItems([]);
  render();
  try {
    await outbox.flush();
    // The proposals and the suspect labels change with every label.
    if (reloadState || name === "all") await loadState();
    const query = name !== "all" && (await requestJson(`api/next${name === "groups" ? "?group" : ""}`));
    if (view !== requested) return;
    view = { name, isGroup: query.isGroup, isLoading: false };
    if (query) {
      grid.setItems(mergeRecords(query.items));
      if (query.isGroup) grid.items.forEach((item) => selection.add(item));
    } else applyFilters();
  } catch (error) {
    connectionError = error;
    requested.hasFailed = true;
  }
  render();
}

/** The list then stays fixed until a filter changes, so that images do not move under the cursor. */
function applyFilters() {
  const hasStatus = STATUS_FILTERS[getElement("status-filter").value];
  const hasConfidence = CONFIDENCE_FILTERS[getElement("confidence-filter").value];
  const hasClass = (item) => !classFilter || getClassName(item) === classFilter;
  const shown = [...items.values()].filter((item) => hasStatus(item) && hasConfidence(item) && hasClass(item));
  selection.clear();
  grid.setItems(shown.sort(SORT_ORDERS[getElement("order").value]));
  render();
}

/** Updates the page once the current event handler has returned, however often it is called. */
function render() {
  if (!isRenderScheduled) queueMicrotask(renderPage);
  isRenderScheduled = true;
}

function renderPage() {
  isRenderScheduled = false;
  let [labelledCount, skippedCount] = [0, 0];
  items.forEach(({ label, skipped }) => (label ? labelledCount++ : (skippedCount += skipped)));
  const skippedText = skippedCount ? `, ${formatCount(skippedCount)} skipped` : "";
  setText(getElement("status"), `${formatCount(labelledCount)} of ${formatCount(items.size)} labelled${skippedText}`);
  renderSaveStatus();

  for (const name of ["next", "groups", "all"]) getElement(`view-${name}`).ariaPressed = name === view.name;
  getElement("view-next").hidden = session.hasModel;
  for (const id of FILTER_IDS) getElement(id).hidden = view.name !== "all";
  getElement("class-filter").textContent = classFilter || "All classes";
  getElement("class-filter").ariaPressed = Boolean(classFilter);
  setText(getElement("hint"), getHint());
  const emptyText = view.name === "all" ? "No images match these filters." : "Every image is labelled or skipped.";
  setText(getElement("empty"), grid.items.length ? "" : view.isLoading ? "Loading…" : emptyText);
  grid.element.classList.toggle("few-items", grid.items.length <= MAX_ENLARGED_ITEMS);
  grid.render();
  if (largeView.element.open) {
    if (largeView.item !== grid.currentItem) showLargeView();
    setText(largeView.title, grid.currentItem ? summarizeItem(grid.currentItem) : getElement("empty").textContent);
  }
  renderActions();
}

function renderSaveStatus() {
  const unsavedCount = outbox.changes.length;
  const error = outbox.error ?? connectionError;
  const remedy = error?.status === 0 ? " Run the same partnet review command again, and this page will continue." : "";
  const unsavedText = unsavedCount ? `${formatCount(unsavedCount, "decision")} not saved yet. ` : "";
  setText(getElement("save-error"), error ? `${unsavedText}${error.message}${remedy}` : "");
  setText(getElement("save-status"), error ? "" : unsavedCount ? "Saving…" : `Saved in ${session.fileName}`);
}

function getHint() {
  if (view.isLoading) return "\u00a0";
  if (view.isGroup) return "These images look alike. Deselect any that do not belong, then type a name for the rest.";
  if (view.name === "next") return "Labelling these improves the proposals most. Accept or correct each one.";
  return `${formatCount(grid.items.length, "image")} shown. Accept or correct the outlined one, or select several.`;
}

function renderActions() {
  const targets = getTargets();
  const countText = targets.length > 1 ? ` ${formatCount(targets.length)}` : "";
  const renderAction = (id, getName, formatName, fallbackText) => {
    const names = new Set(targets.map(getName));
    const [name] = names;
    getElement(id).disabled = !targets.length || (names.size === 1 && !name);
    getElement(id).lastChild.textContent = names.size === 1 && name ? formatName(name) : fallbackText;
  };
  const suffix = countText && ` for${countText}`;
  renderAction("accept", getAcceptedClass, (name) => `Accept ${name}${suffix}`, `Accept${countText}`);
  renderAction("alternative", getAlternativeClass, (name) => `Pick ${name}${suffix}`, "Runner-up");
  getElement("pick").lastChild.textContent = countText ? `Name${countText}…` : "Name…";
  getElement("inspect").lastChild.textContent = largeView.element.open ? "Back" : "Details";
  getElement("pick").classList.toggle("primary", getElement("accept").disabled);
  getElement("accept").classList.toggle("primary", !getElement("accept").disabled);
  for (const id of ["pick", "skip", "inspect"]) getElement(id).disabled = !targets.length;
  getElement("undo").disabled = !undoStack.length;
}

function showLargeView() {
  const item = (largeView.item = grid.currentItem);
  largeViewFooter.append(getElement("actions"));
  largeView.show("", ...(item ? createLargeView(item, session) : []));
}

// Commands

function writeDecisions(decisions) {
  const changes = decisions.map(([item, { label, skipped }]) => {
    const change = { id: item.id, label, skipped, previousLabel: item.label };
    Object.assign(item, { label, skipped, suspect: "" });
    return change;
  });
  outbox.addChanges(changes);
  showNotice("");
}

/** Applies `getDecision(item)` to the targets, except where it returns nothing, and advances. */
function decideTargets(getDecision) {
  const targets = getTargets();
  const decisions = targets.map((item) => [item, getDecision(item)]).filter(([, decision]) => decision);
  const question = `Record this decision for ${formatCount(decisions.length)} images?`;
  if (!decisions.length || (decisions.length > MAX_UNCONFIRMED_CHANGES && !confirm(question))) return;
  const previous = decisions.map(([item, { label }]) => [item, { label: item.label, skipped: item.skipped }, label]);
  undoStack.push({ previous, view, shown: grid.items, cursor: grid.cursor, selected: [...selection] });
  writeDecisions(decisions);
  const wasGroupNamed = view.isGroup && targets.length > 1;
  const decided = new Set(targets);
  const isCursorOnly = targets.length === 1 && targets[0] === grid.currentItem;
  targets.forEach((item) => selection.delete(item));
  if (view.name !== "all" && (wasGroupNamed || grid.items.every(isDecided))) return showView(view.name);

  const start = 1 + (isCursorOnly ? grid.cursor : grid.items.findLastIndex((item) => decided.has(item)));
  if (view.name === "all") grid.moveCursor(Math.min(start, grid.items.length - 1));
  else {
    const undecidedIndices = grid.items.flatMap((item, index) => (isDecided(item) ? [] : index));
    grid.moveCursor(undecidedIndices.find((index) => index >= start) ?? undecidedIndices[0]);
  }
  render();
}

const labelTargets = (getName) => decideTargets((item) => getName(item) && { label: getName(item), skipped: false });

function undoDecision() {
  const step = undoStack.pop();
  if (!step) return;
  // A label that another tab has replaced since then is not this tab's to undo.
  writeDecisions(step.previous.filter(([item, , appliedLabel]) => item.label === appliedLabel));
  view = { ...step.view };
  selection.clear();
  step.selected.forEach((item) => selection.add(item));
  grid.setItems(step.shown, { keepPosition: true });
  grid.moveCursor(step.cursor);
  render();
}

function getClassCounts(getName) {
  const all = [...items.values()];
  const originals = all.map((item) => item.original).filter(Boolean);
  return countClasses([...session.classNames, ...originals], all, getName);
}

function pickClass() {
  const targets = getTargets();
  if (!targets.length) return;
  classPicker.show({
    title: targets.length > 1 ? `Name these ${formatCount(targets.length)} images` : "Name this image",
    imageUrls: targets.slice(0, MAX_PICKER_IMAGES).map((item) => getImageUrl(item.id, session.runId)),
    counts: getClassCounts((item) => item.label),
    allowNew: true,
    emptyTitle: targets.some((item) => item.label) ? "No label" : "",
    onPick: (name) => decideTargets(() => ({ label: name.toWellFormed().normalize(), skipped: false })),
  });
}

function selectRange(from, to) {
  grid.items.slice(Math.min(from, to), Math.max(from, to) + 1).forEach((item) => selection.add(item));
}

function toggleSelection() {
  if (grid.currentItem && !selection.delete(grid.currentItem)) selection.add(grid.currentItem);
}

function toggleLargeView() {
  if (largeView.element.open) largeView.element.close();
  else if (grid.currentItem) showLargeView();
}

const BUTTON_COMMANDS = {
  accept: () => labelTargets(getAcceptedClass),
  alternative: () => labelTargets(getAlternativeClass),
  pick: pickClass,
  skip: () => decideTargets((item) => ({ label: item.label, skipped: !item.label })),
  undo: undoDecision,
  inspect: toggleLargeView,
  help: () => helpDialog.show("Keys", getElement("keys").content.cloneNode(true)),
};
const KEY_COMMANDS = {
  Enter: () => (getTargets().some(getAcceptedClass) ? BUTTON_COMMANDS.accept() : pickClass()),
  ",": BUTTON_COMMANDS.alternative,
  ".": BUTTON_COMMANDS.skip,
  "/": pickClass,
  "?": toggleLargeView,
  " ": toggleSelection,
  Backspace: undoDecision,
  Delete: () => decideTargets(() => ({ label: "", skipped: false })),
  Escape: () => (largeView.element.open ? largeView.element.close() : selection.clear()),
  "Control+z": undoDecision,
  "Control+a": () => selectRange(0, grid.items.length),
};

// Input

function handleClick(index, event) {
  const previousCursor = grid.cursor;
  grid.moveCursor(index);
  if (event.shiftKey) selectRange(previousCursor, index);
  else toggleSelection();
  render();
}

function handleKey(event) {
  const isControlKey = event.target.matches("button") && ["Enter", " "].includes(event.key);
  if (isControlKey || event.target.closest("select, #class-picker, #help-dialog")) return;
  // AltGr, which types characters on many layouts, reports as Control and Alt.
  const isShortcut = (event.ctrlKey && !event.altKey) || event.metaKey;
  const command = KEY_COMMANDS[isShortcut ? `Control+${event.key}` : event.key];
  const scrollsLargeView = largeView.element.open && !["ArrowLeft", "ArrowRight"].includes(event.key);
  const target = isShortcut || event.altKey || scrollsLargeView ? undefined : grid.getKeyTarget(event.key);
  if (target !== undefined) {
    if (event.shiftKey) selectRange(grid.cursor, target);
    grid.moveCursor(target);
  } else if (command) {
    if (!event.repeat) command(); // A held key must not label images that nobody saw.
  } else {
    // The character then lands in the picker's input, which takes the focus.
    if (!isShortcut && ([...event.key].length === 1 || ["Dead", "Process"].includes(event.key))) pickClass();
    return;
  }
  event.preventDefault();
  render();
}

function focusImages() {
  if (!document.querySelector("#class-picker[open], #help-dialog[open]")) {
    (largeView.element.open ? largeView.body : getElement("grid")).focus();
  }
}

function bindControls() {
  const bindButton = (id, command) => {
    getElement(id).onclick = () => {
      focusImages();
      command();
      render();
    };
  };
  for (const [id, command] of Object.entries(BUTTON_COMMANDS)) bindButton(id, command);
  for (const name of ["next", "groups", "all"]) bindButton(`view-${name}`, () => showView(name));
  bindButton("class-filter", () =>
    classPicker.show({
      title: "Show one class",
      counts: getClassCounts(getClassName),
      emptyTitle: "All classes",
      onPick(name) {
        classFilter = name;
        applyFilters();
      },
    }),
  );
  const menus = { "status-filter": STATUS_FILTERS, "confidence-filter": CONFIDENCE_FILTERS, order: SORT_ORDERS };
  for (const [id, options] of Object.entries(menus)) {
    const select = getElement(id);
    let isKeyboardInput = false; // Arrow keys fire a change for each option passed, so the menu keeps the focus.
    fillSelect(select, Object.keys(options));
    select.onkeydown = () => (isKeyboardInput = true);
    select.onpointerdown = () => (isKeyboardInput = false);
    select.onchange = () => {
      applyFilters();
      if (!isKeyboardInput) focusImages();
    };
  }
  largeView.element.onclose = () => {
    if (largeView.element.open) return;
    document.querySelector("body > footer").append(getElement("actions"));
    focusImages();
    render();
  };
  document.addEventListener("keydown", handleKey);
  addEventListener("beforeunload", (event) => outbox.error && event.preventDefault());
}

try {
  await loadState();
  bindControls();
  outbox.flush();
  const hasUnknownImages = items.values().some((item) => !item.original);
  if (!session.hasModel && hasUnknownImages) showView("next");
  else {
    view = { name: "all", isGroup: false, isLoading: false };
    applyFilters();
  }
  focusImages();
  setTimeout(pollChanges, POLL_INTERVAL_MS);
} catch (error) {
  setText(getElement("save-error"), `${error.message} Reload the page to try again.`);
}
