// Sends the review page's decisions to the server in order, and keeps each in localStorage until it is on disk.

import { requestJson } from "./components.js";

const RETRY_DELAY_MS = 1000;

export class Outbox {
  error = null; // The reason why the last attempt failed.
  #batches = new Map(); // From storage key to a list of changes, oldest first.
  #sending = null;
  #sequence = 0;

  /** `onUpdate(response)` runs after each attempt, with the server's response if it succeeded. */
  constructor(fileId, onUpdate) {
    Object.assign(this, { fileId, onUpdate, prefix: `partnet-outbox-${fileId}-` });
    this.#useStorage((storage) => {
      for (const key of Object.keys(storage).sort()) {
        if (key.startsWith(this.prefix)) this.#batches.set(key, JSON.parse(storage[key]));
      }
    });
  }

  get changes() {
    return [...this.#batches.values()].flat();
  }

  addChanges(changes) {
    const key = `${this.prefix}${Date.now()}-${String(this.#sequence++).padStart(9, "0")}-${Math.random()}`;
    this.#batches.set(key, changes);
    this.#useStorage((storage) => storage.setItem(key, JSON.stringify(changes)));
    this.flush();
  }

  /** Resolves when no change is left to send. */
  async flush() {
    while (this.#batches.size) await (this.#sending ??= this.#sendBatches().finally(() => (this.#sending = null)));
  }

  async #sendBatches() {
    const keys = [...this.#batches.keys()];
    const body = JSON.stringify({ fileId: this.fileId, changes: this.changes });
    let response;
    try {
      const headers = { "Content-Type": "application/json" };
      response = await requestJson("api/decisions", { method: "POST", headers, body });
    } catch (error) {
      this.error = error;
      this.onUpdate(null);
      return new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
    }
    for (const key of keys) {
      this.#batches.delete(key);
      this.#useStorage((storage) => storage.removeItem(key));
    }
    this.error = null;
    this.onUpdate(response);
  }

  #useStorage(action) {
    try {
      action(localStorage);
    } catch {
      // Storage is disabled or full. The page asks for confirmation before it closes with unsaved changes.
    }
  }
}
