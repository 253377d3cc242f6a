// Keeps the prediction page's results and files in IndexedDB, so that a reload loses nothing.

const waitForRequest = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

export class ResultStore {
  #database;

  /** Each model has its own database, so that the results of two models served on one port never mix. */
  constructor(modelId) {
    this.#database = Promise.try(() => {
      const request = indexedDB.open(`partnet-${modelId}`);
      request.onupgradeneeded = () => ["items", "files"].forEach((name) => request.result.createObjectStore(name));
      return waitForRequest(request);
    });
  }

  async loadItems() {
    return waitForRequest((await this.#database).transaction("items").objectStore("items").getAll());
  }

  async loadFile(id) {
    return waitForRequest((await this.#database).transaction("files").objectStore("files").get(id));
  }

  saveItems(items) {
    return this.#write("items", (store) => items.forEach((item) => store.put(item, item.id)));
  }

  saveFile(id, file) {
    return this.#write("files", (store) => store.put(file, id));
  }

  clear() {
    return Promise.all(["items", "files"].map((name) => this.#write(name, (store) => store.clear())));
  }

  async #write(storeName, update) {
    const transaction = (await this.#database).transaction(storeName, "readwrite");
    update(transaction.objectStore(storeName));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  }
}
