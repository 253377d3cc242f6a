// How the review page filters and displays one item, in the grid and in the large view.

import { createElement, describePrediction, describeRunnerUp, formatConfidence, requestJson } from "./components.js";

const DEBOUNCE_MS = 150; // An item that is shown for less time costs the server no explanation.

const isUnreviewed = (item) => !item.label && !item.skipped;

export const STATUS_FILTERS = {
  "To review": isUnreviewed,
  Unfamiliar: (item) => item.unfamiliar && !item.label,
  "Suspect labels": (item) => item.suspect,
  Labelled: (item) => item.label,
  Skipped: (item) => item.skipped,
  Everything: () => true,
};

export const CONFIDENCE_FILTERS = {
  "Any confidence": () => true,
  ...Object.fromEntries([50, 70, 90].map((limit) => [`Below ${limit}%`, (item) => 100 * item.confidence < limit])),
  "90% or more": (item) => item.confidence >= 0.9 && !item.unfamiliar,
};

const hasOtherOriginal = (item) => Boolean(item.original) && item.original !== item.proposal;

/** The class that the accept key gives. It never replaces a person's label. */
export const getAcceptedClass = (item) => item.label || item.proposal || item.original;

/** The class that the second key gives. */
export function getAlternativeClass(item) {
  const candidates = [item.suspect, item.proposal, item.original, item.runnerUp];
  return candidates.find((name) => name && name !== getAcceptedClass(item)) ?? "";
}

export const getImageUrl = (id, runId) => `api/items/${id}/image?run=${runId}`;

/** Returns the `createCard` fields of `item`. */
export function describeItem(item, runId) {
  const fields = { name: item.name, imageUrl: getImageUrl(item.id, runId) };
  const resemblance = item.suspect && `Resembles ${item.suspect}`;
  if (item.label) {
    return item.suspect
      ? { ...fields, title: item.label, state: "suspect", badge: "Suspect label", lines: [resemblance] }
      : { ...fields, title: item.label, state: "reviewed", badge: "✓ Labelled" };
  }
  if (!item.proposal) Object.assign(fields, { title: item.original || "No label yet", state: "pending" });
  else {
    const originalLine = hasOtherOriginal(item) && `Was labelled ${item.original}`;
    Object.assign(fields, describePrediction(item, originalLine || resemblance || describeRunnerUp(item)));
  }
  if (item.skipped) return { ...fields, state: "skipped", badge: "Skipped" };
  return item.suspect ? { ...fields, state: "suspect", badge: "Suspect label" } : fields;
}

/** Returns the state of `item` as one line. */
export function summarizeItem(item) {
  const { title, confidence, badge, lines = [] } = describeItem(item);
  return [badge, title, confidence && `${formatConfidence(confidence)} sure`, ...lines].filter(Boolean).join(" · ");
}

/** Returns the elements of the large view. They fill in as the server responds. */
export function createLargeView(item, { runId, hasModel }) {
  const [explanation, similar] = [createElement("div"), createElement("div")];
  const loadSection = async (element, resource, render) => {
    await new Promise((resolve) => setTimeout(resolve, DEBOUNCE_MS));
    if (!element.isConnected) return;
    try {
      render(await requestJson(`api/items/${item.id}/${resource}`));
    } catch (error) {
      element.replaceChildren(createElement("p", { class: "error" }, error.message));
    }
  };
  if (hasModel) {
    explanation.textContent = "Finding the parts…";
    loadSection(explanation, "explanation", ({ html }) => (explanation.innerHTML = html)); // The server escapes it.
  }
  loadSection(similar, "similar", ({ classes }) => {
    for (const [name, ids] of classes) {
      const images = ids.map((id) => createElement("img", { src: getImageUrl(id, runId), alt: name }));
      const heading = createElement("h3", { class: "divided" }, `Most similar images labelled ${name}`);
      similar.append(heading, createElement("div", { class: "similar" }, ...images));
    }
  });
  const image = createElement("img", { class: "large-image", src: `${getImageUrl(item.id, runId)}&large`, alt: "" });
  return [createElement("p", { class: "quiet" }, item.name), hasModel && explanation, image, similar];
}
