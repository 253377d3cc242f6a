// The components that the prediction page and the review page share. All user text is inserted as text nodes.

const REQUEST_TIMEOUT_MS = 120_000;
const LOW_CONFIDENCE = 0.7;
const MAX_LISTED_CLASSES = 500;

const formatNumber = new Intl.NumberFormat("en").format;

export const getElement = (id) => document.getElementById(id);
export const formatCount = (count, noun = "", plural = `${noun}s`) =>
  `${formatNumber(count)} ${noun && (count === 1 ? noun : plural)}`.trim();
export const formatConfidence = (fraction) => (fraction >= 0.995 ? ">99%" : `${Math.round(100 * fraction)}%`);
export const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

export function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

/** Shows `text` in `element`, or hides the element if `text` is empty. Unchanged text is not announced again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** `status` is the HTTP status, or 0 if no response arrived. */
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function requestJson(url, options = {}) {
  const controller = new AbortController();
  const timer = setTimeout(() => controller.abort(), REQUEST_TIMEOUT_MS);
  let response, text;
  try {
    response = await fetch(url, { ...options, signal: controller.signal });
    text = await response.text();
  } catch {
    const timeoutMessage = `The server did not respond within ${REQUEST_TIMEOUT_MS / 1000} seconds.`;
    throw new RequestError(controller.signal.aborted ? timeoutMessage : "The server cannot be reached.", 0);
  } finally {
    clearTimeout(timer);
  }
  let body = null;
  try {
    body = JSON.parse(text);
  } catch {
    // A proxy or an unhandled exception responds with text or HTML.
  }
  if (response.ok && body) return body;
  const status = `${response.status} ${response.statusText}`.trim();
  throw new RequestError(body?.detail ?? `The server sent an unexpected response (HTTP ${status}).`, response.status);
}

// An item has `name` and, once predicted, `proposal`, `confidence` and `unfamiliar`. A person may add `label`.
export const getClassName = (item) => item.label || item.proposal || "";
const getConfidenceRank = (item) => (item.confidence ?? -2) - (item.unfamiliar ? 1 : 0);

/** Comparators by their title in the sort menu. Unfamiliar images rank below every familiar one. */
export const SORT_ORDERS = {
  "Least confident first": (a, b) => getConfidenceRank(a) - getConfidenceRank(b),
  "Most confident first": (a, b) => getConfidenceRank(b) - getConfidenceRank(a),
  "By class": (a, b) => compareText(getClassName(a), getClassName(b)) || getConfidenceRank(b) - getConfidenceRank(a),
  "By file name": (a, b) => compareText(a.name, b.name),
};

export function fillSelect(select, titles) {
  select.replaceChildren(...titles.map((title) => new Option(title)));
}

/** Returns a map from class name to item count, including the `classNames` that no item has. */
export function countClasses(classNames, items, getName = getClassName) {
  const counts = new Map(classNames.map((name) => [name, 0]));
  for (const name of items.map(getName)) if (name) counts.set(name, (counts.get(name) ?? 0) + 1);
  return counts;
}

/** Returns the content of a grid cell. `state` is a CSS class, and `lines` are up to two lines of text. */
export function createCard({ imageUrl, name, title, state = "", confidence = null, badge = "", lines = [] }) {
  const meter = confidence !== null && [
    createElement("span", { class: "meter" }, createElement("span", { style: `width: ${100 * confidence}%` })),
    `${formatConfidence(confidence)} sure`,
  ];
  const isLow = confidence !== null && confidence < LOW_CONFIDENCE;
  return createElement(
    "div",
    { class: `tile ${state} ${isLow ? "low-confidence" : ""}` },
    createElement(
      "div",
      { class: "thumbnail" },
      imageUrl && createElement("img", { src: imageUrl, alt: "", draggable: "false" }),
      badge && createElement("span", { class: "badge" }, badge),
    ),
    createElement("div", { class: "tile-title", title }, createElement("span", {}, title)),
    meter && createElement("div", { class: "tile-confidence" }, ...meter),
    ...lines.filter(Boolean).map((line) => createElement("div", { class: "tile-line", title: line }, line)),
    createElement("div", { class: "tile-name", title: name }, createElement("bdi", {}, name)),
  );
}

/** Returns the `createCard` fields for a prediction. For an unfamiliar image, the class is only a footnote. */
export function describePrediction(item, secondLine) {
  return item.unfamiliar
    ? { title: "Unfamiliar", state: "unfamiliar", lines: [`Nearest class: ${item.proposal}`, secondLine] }
    : { title: item.proposal, confidence: item.confidence, lines: [secondLine] };
}

export const describeRunnerUp = (item) =>
  item.runnerUp && !item.unfamiliar ? `or ${item.runnerUp}, ${formatConfidence(item.runnerUpConfidence)}` : "";

/** A keyboard-navigable grid that keeps only the visible rows in the DOM, so its cost is independent of the count. */
export class VirtualGrid {
  items = [];
  cursor = 0;
  #cells = new Map();
  #columnCount = 1;
  #rowHeight = 1;

  /** `describeItem(item)` returns the `createCard` fields. `onClick(index, event)` handles a click on a cell. */
  constructor(element, { describeItem, onClick, isSelected = () => false }) {
    Object.assign(this, { element, describeItem, isSelected });
    this.content = element.appendChild(createElement("div", { class: "grid-content" }));
    element.onscroll = () => this.render();
    element.onclick = (event) => {
      const cell = event.target.closest(".cell");
      if (cell) onClick(Number(cell.ariaPosInSet) - 1, event);
    };
    new ResizeObserver(() => this.render()).observe(element);
  }

  get currentItem() {
    return this.items[this.cursor];
  }

  setItems(items, { keepPosition = false } = {}) {
    this.cursor = keepPosition ? Math.max(0, items.indexOf(this.currentItem)) : 0;
    this.items = items;
    if (!keepPosition) this.element.scrollTop = 0;
    this.render();
  }

  /** Returns the index that a navigation key leads to, or undefined for any other key. */
  getKeyTarget(key) {
    const page = this.#columnCount * Math.max(1, Math.floor(this.element.clientHeight / this.#rowHeight));
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -this.#columnCount,
      ArrowDown: this.#columnCount,
      PageUp: -page,
      PageDown: page,
      Home: -Infinity,
      End: Infinity,
    };
    return key in steps ? Math.max(0, Math.min(this.items.length - 1, this.cursor + steps[key])) : undefined;
  }

  moveCursor(index) {
    this.cursor = index;
    const top = Math.floor(index / this.#columnCount) * this.#rowHeight;
    const { scrollTop, clientHeight } = this.element;
    this.element.scrollTop = Math.min(top, Math.max(scrollTop, top + this.#rowHeight - clientHeight));
    this.render();
  }

  render() {
    const style = getComputedStyle(this.element);
    const [minWidth, textHeight] = ["--cell-width", "--text-height"].map((name) =>
      parseFloat(style.getPropertyValue(name)),
    );
    const { clientWidth, clientHeight } = this.element;
    const columnCount = (this.#columnCount = Math.max(1, Math.floor(clientWidth / minWidth)));
    const width = Math.floor(clientWidth / columnCount);
    const height = (this.#rowHeight = Math.round(0.8 * width) + textHeight);
    this.content.style.height = `${Math.ceil(this.items.length / columnCount) * height}px`;

    const { scrollTop } = this.element;
    const start = Math.max(0, Math.floor(scrollTop / height) - 1) * columnCount;
    const end = (Math.ceil((scrollTop + clientHeight) / height) + 1) * columnCount;
    const cells = new Map();
    this.items.slice(start, end).forEach((item, offset) => {
      const index = start + offset;
      const cell = this.#cells.get(item) ?? createElement("div", { role: "option" });
      const fields = this.describeItem(item);
      const signature = JSON.stringify(fields);
      if (cell.signature !== signature) cell.replaceChildren(createCard(fields));
      cell.signature = signature;
      const [left, top] = [(index % columnCount) * width, Math.floor(index / columnCount) * height];
      const attributes = {
        id: `cell-${index}`,
        class: index === this.cursor ? "cell current" : "cell",
        style: `left: ${left}px; top: ${top}px; width: ${width}px; height: ${height}px`,
        "aria-selected": String(this.isSelected(item)),
        "aria-posinset": String(index + 1),
        "aria-setsize": String(this.items.length),
      };
      for (const [name, value] of Object.entries(attributes)) {
        if (cell.getAttribute(name) !== value) cell.setAttribute(name, value); // Each write invalidates styles.
      }
      cells.set(item, cell);
    });
    for (const [item, cell] of this.#cells) if (!cells.has(item)) cell.remove();
    // Cells stay in reading order, and those already in place are not moved, which would cancel a click on them.
    [...cells.values()].forEach((cell, offset) => {
      const occupant = this.content.children[offset];
      if (occupant !== cell) this.content.insertBefore(cell, occupant ?? null);
    });
    this.#cells = cells;
    this.element.setAttribute("aria-activedescendant", `cell-${this.cursor}`);
  }
}

/** A modal dialog with a title, a close button and a `body`. A click on the backdrop closes it. */
export class Dialog {
  constructor(id) {
    this.title = createElement("h2", { id: `${id}-title` });
    this.body = createElement("div", { class: "dialog-body", tabindex: "-1" });
    const closeButton = createElement("button", { onclick: () => this.element.close() }, "Close");
    this.element = createElement(
      "dialog",
      { id, "aria-labelledby": `${id}-title`, closedby: "any" },
      createElement("header", {}, this.title, closeButton),
      this.body,
    );
    document.body.append(this.element);
  }

  show(title, ...children) {
    this.title.textContent = title;
    this.body.replaceChildren(...children.filter(Boolean));
    if (!this.element.open) this.element.showModal();
    this.body.focus();
  }
}

const foldText = (text) =>
  text.normalize("NFKD").replace(/\p{Diacritic}/gu, "").replace(/[\s_]+/g, " ").trim().toLowerCase();

/** Returns the names that contain every word of `query`: an exact match, then prefixes, then the others. */
function searchNames(names, query) {
  const folded = foldText(query);
  const words = folded.split(" ");
  const getRank = (text) => [text === folded, text.startsWith(folded), text.includes(` ${folded}`), true].indexOf(true);
  return names
    .map((name) => ({ name, text: foldText(name) }))
    .filter(({ text }) => words.every((word) => text.includes(word)))
    .map(({ name, text }) => ({ name, rank: name === query ? -1 : getRank(text) }))
    .sort((a, b) => a.rank - b.rank || compareText(a.name, b.name))
    .map(({ name }) => name);
}

/** The searchable list of all classes, with their counts. */
export class ClassPicker {
  #dialog = new Dialog("class-picker");

  /**
   * Calls `onPick(name)` with the chosen class. `emptyTitle` names an option for "no class", whose name is "".
   * With `allowNew`, text that is not a class name is offered as a new class. `imageUrls` are shown above.
   */
  show({ title, counts, onPick, emptyTitle = "", allowNew = false, imageUrls = [] }) {
    const list = createElement("div", { id: "class-options", role: "listbox", "aria-label": "Classes" });
    const input = createElement("input", {
      role: "combobox",
      "aria-label": "Class name",
      "aria-controls": list.id,
      "aria-expanded": "true",
      placeholder: allowNew ? "Type a class, or a new name" : "Type to search",
      autocomplete: "off",
      autocapitalize: "off",
      maxlength: 200,
    });
    const footer = createElement("p", { class: "quiet" });
    let activeIndex = 0;

    const activateOption = (index) => {
      activeIndex = (index + list.children.length) % list.children.length || 0;
      [...list.children].forEach((option, other) => (option.ariaSelected = other === activeIndex));
      input.setAttribute("aria-activedescendant", `class-option-${activeIndex}`);
      list.children[activeIndex]?.scrollIntoView({ block: "nearest" });
    };
    const renderOptions = () => {
      const query = input.value.trim();
      const names = searchNames([...counts.keys()], query);
      const options = names.slice(0, MAX_LISTED_CLASSES).map((name) => [name, name, formatCount(counts.get(name))]);
      const isKnown = names.length > 0 && names[0].toLowerCase() === query.toLowerCase();
      if (allowNew && query && !isKnown) options.push([query, `New class “${query}”`, ""]);
      if (emptyTitle && !query) options.unshift(["", emptyTitle, ""]);
      list.replaceChildren(
        ...options.map(([name, text, count], index) => {
          const onclick = () => {
            this.#dialog.element.close();
            onPick(name);
          };
          const children = [createElement("span", {}, text), createElement("span", { class: "quiet" }, count)];
          return createElement("div", { id: `class-option-${index}`, role: "option", onclick }, ...children);
        }),
      );
      const hiddenCount = names.length - MAX_LISTED_CLASSES;
      const overflowText = hiddenCount > 0 ? `Type to search ${formatCount(hiddenCount)} more.` : "";
      setText(footer, query && !options.length ? "No class matches." : overflowText);
      activateOption(0);
    };

    input.oninput = renderOptions;
    input.onkeydown = (event) => {
      event.stopPropagation();
      if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Enter") list.children[activeIndex]?.click();
      else activateOption(activeIndex + (event.key === "ArrowDown" ? 1 : -1));
    };
    const images = imageUrls.map((src) => createElement("img", { src, alt: "" }));
    const preview = images.length > 0 && createElement("div", { class: "picker-images" }, ...images);
    this.#dialog.show(title, preview, input, list, footer);
    renderOptions();
    input.focus();
  }
}
