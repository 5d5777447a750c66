// Shared by every page. Users' text enters the DOM only through textContent.

export const getElement = (id) => document.getElementById(id);

/** Rounds down, so that a score below the reject threshold never reads 1.00. */
export const formatScore = (score) => (Math.floor(score * 100 + 1e-9) / 100).toFixed(score < 100 ? 2 : 0);

/** Shows `message` until it is dismissed. Null hides it. */
export function showError(message) {
  getElement("problem").firstElementChild.textContent = message ?? "";
  getElement("problem").hidden = !message;
}

export const isErrorShown = () => !getElement("problem").hidden;

/** A failed request. `body` is the server's JSON response, or {} if there was none. */
class ApiError extends Error {
  constructor(message, body = {}) {
    super(message);
    this.body = body;
  }
}

/** Returns the JSON response to a GET, or to a POST of `body`. Throws an ApiError. */
export async function callApi(path, body, timeoutSeconds = 600) {
  const isJson = body?.constructor === Object;
  let response, text;
  try {
    // Prefixed with the origin, since fetch refuses a page URL that holds credentials.
    response = await fetch(location.origin + path, {
      method: body === undefined ? "GET" : "POST",
      body: isJson ? JSON.stringify(body) : body,
      headers: isJson ? { "content-type": "application/json" } : {},
      signal: AbortSignal.timeout(1000 * timeoutSeconds),
    });
    text = await response.text();
  } catch (error) {
    const isTimeout = error.name === "TimeoutError";
    throw new ApiError(isTimeout ? `The server did not respond within ${timeoutSeconds} s.` : "The server cannot be reached.");
  }
  if (!response.headers.get("content-type")?.includes("json")) throw new ApiError(`The server responded with status ${response.status}.`);
  const result = JSON.parse(text);
  if (response.ok) return result;
  const [problem] = Array.isArray(result.detail) ? result.detail : [];
  throw new ApiError(problem ? `${problem.loc.at(-1)}: ${problem.msg}` : result.detail, result);
}

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Replaces the rows of `tableBody`. A cell is text or a node; those from `firstNumericColumn` on align right. */
export function fillTable(tableBody, rows, firstNumericColumn) {
  const createCell = (content, column) => createElement("td", { className: column >= firstNumericColumn ? "n" : "" }, content);
  tableBody.replaceChildren(...rows.map((cells) => createElement("tr", {}, ...cells.map(createCell))));
}

const TEXT_CONTROLS = "select, input:not([type=file], [type=range], [type=checkbox])";

/** Binds lower-case key names to handlers. Keys are ignored in text fields and dialogs. */
export function bindKeys(handlers, { allowRepeat = false } = {}) {
  document.addEventListener("keydown", (event) => {
    const handler = handlers[event.key?.toLowerCase()];
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    if (!handler || hasModifier || event.target.matches(TEXT_CONTROLS) || document.querySelector("dialog[open]")) return;
    event.preventDefault();
    if (allowRepeat || !event.repeat) handler();
  });
}

/** Tells the server the browser's time zone, and reloads once if the page used another. */
function syncTimezone() {
  const { timeZone } = Intl.DateTimeFormat().resolvedOptions();
  const cookie = `timezone=${timeZone}`;
  const isStored = () => document.cookie.split("; ").includes(cookie);
  if (timeZone === document.documentElement.dataset.timezone || isStored()) return;
  document.cookie = `${cookie}; path=/; max-age=31536000; samesite=lax`;
  if (isStored()) location.reload();
}

syncTimezone();
getElement("dismiss").onclick = () => showError(null);
document.addEventListener("keydown", (event) => {
  if (event.target.matches(TEXT_CONTROLS) && ["Enter", "Escape"].includes(event.key) && !event.isComposing) {
    if (event.key === "Escape" || !event.target.form) event.target.blur();
  }
  if (event.key === "Escape") showError(null);
});
// A page restored from the back/forward cache would show outdated marks.
window.addEventListener("pageshow", (event) => event.persisted && location.reload());

const nameField = getElement("who");
if (nameField && !nameField.readOnly) {
  nameField.value = localStorage.getItem("who") ?? "";
  nameField.oninput = () => localStorage.setItem("who", nameField.value);
}
