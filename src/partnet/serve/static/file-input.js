// Collects files from the file dialogs, drag and drop and the clipboard, as { name, file } objects.

import { compareText, getElement } from "./components.js";

const IMAGE_SUFFIX = /\.(jpe?g|jpe|jfif|mpo|png|tiff?|webp|avif|bmp|gif|jp2|j2k|p[pgnb]m|hei[cf]|hif)$/i;
const HIDDEN_PATH = /\/(\.|__MACOSX\/|@eaDir\/|Thumbs\.db$|desktop\.ini$)/i;

async function readEntry(entry) {
  const name = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ name, file: await new Promise((...callbacks) => entry.file(...callbacks)) }];
    const reader = entry.createReader();
    const children = [];
    // Each call returns a limited number of entries, and an empty list at the end.
    for (let batch; (batch = await new Promise((...callbacks) => reader.readEntries(...callbacks))).length; ) {
      children.push(...batch);
    }
    return (await Promise.all(children.map(readEntry))).flat();
  } catch {
    return [{ name, file: null }]; // Listed as a failure.
  }
}

/** Calls `onFiles(inputs, ignoredNames)`. Files in directories are filtered by suffix; others are all passed on. */
export function listenForFiles(onFiles) {
  const submitInputs = (inputs) => {
    const visible = inputs.filter(({ name }) => !HIDDEN_PATH.test(name));
    if (visible.some(({ name }) => name.includes("/"))) visible.sort((a, b) => compareText(a.name, b.name));
    const { accepted = [], ignored = [] } = Object.groupBy(visible, ({ name, file }) =>
      !file || !name.includes("/") || IMAGE_SUFFIX.test(name) ? "accepted" : "ignored",
    );
    onFiles(accepted, ignored.map(({ name }) => name));
  };
  const describeFile = (file) => ({ name: file.webkitRelativePath || file.name, file });
  const readTransfer = async (transfer) => {
    // The items are accessible only until the event handler first awaits.
    const items = [...transfer.items].filter((item) => item.kind === "file");
    const reads = items.map((item) => {
      const entry = item.webkitGetAsEntry();
      return entry?.isDirectory ? readEntry(entry) : describeFile(item.getAsFile());
    });
    submitInputs((await Promise.all(reads)).flat());
  };

  for (const [buttonId, inputId] of [["choose-files", "file-input"], ["choose-directory", "directory-input"]]) {
    const input = getElement(inputId);
    getElement(buttonId).onclick = () => input.click();
    input.onchange = () => {
      submitInputs([...input.files].map(describeFile));
      input.value = "";
    };
  }
  document.addEventListener("paste", (event) => event.clipboardData.files.length && readTransfer(event.clipboardData));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type === "drop") readTransfer(event.dataTransfer);
    });
  }
}
