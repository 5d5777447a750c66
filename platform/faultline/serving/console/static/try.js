import { callApi, fillTable, formatScore, getElement, showError } from "./common.js";
import { MarkingPanel } from "./marking.js";
import { Viewer } from "./viewer.js";

const viewer = new Viewer();
const panel = new MarkingPanel(viewer);
let currentFile;
let requestCount = 0; // only the response to the latest request is shown

/** A copy in memory, so that a mark stores the bytes that were inspected. */
async function readFile(file) {
  try {
    return new File([await file.arrayBuffer()], file.name);
  } catch {
    throw new Error("it is a directory or cannot be read. Choose one image file.");
  }
}

async function inspectFile(file) {
  if (!file) return;
  const requestNumber = ++requestCount;
  const category = getElement("category").value;
  currentFile = file;
  showError(null);
  panel.reset();
  panel.setTarget(null);
  getElement("result").hidden = true;
  Object.assign(getElement("busy"), { hidden: false, textContent: `Inspecting ${file.name} as ${category}…` });
  try {
    const copy = await readFile(file);
    const result = await callApi(`/console/try?${new URLSearchParams({ category })}`, copy);
    if (requestNumber === requestCount) showResult(copy, result);
  } catch (error) {
    if (requestNumber === requestCount) showError(`${file.name}: ${error.message}`);
  }
  if (requestNumber === requestCount) getElement("busy").hidden = true;
}

function showResult(file, result) {
  const { category, verdict, warning } = result;
  getElement("result").hidden = false;
  getElement("name").textContent = `${file.name}, inspected as ${category}`;
  for (const name of ["image", "heat", "similar"]) getElement(name).src = result[name] ?? "";
  Object.assign(getElement("verdict"), { textContent: verdict, className: `verdict ${verdict}` });
  getElement("score").textContent =
    `${file.name} scores ${formatScore(result.score)} with version ${result.version} of ${category}. ` +
    (result.review < 1 ? `Review starts at ${formatScore(result.review)}, reject at 1.` : "Reject starts at 1.");
  Object.assign(getElement("warning"), { textContent: warning, hidden: !warning });
  const rows = result.regions.map(({ x, y, width, height, defect_type, score }) => [`${x}, ${y}`, `${width}×${height}`, defect_type ?? "–", formatScore(score)]);
  fillTable(getElement("regions"), rows.length ? rows : [["None", "", "", ""]], 3);
  viewer.setImageSize(...result.size);
  viewer.setRegions(result.regions);
  viewer.fitImage();
  panel.setTarget({
    name: file.name,
    mark: result.mark,
    defectTypes: result.defect_types,
    send(body) {
      const form = new FormData();
      form.set("mark", JSON.stringify(body));
      form.set("file", file);
      return callApi(`/console/try/mark?${new URLSearchParams({ category })}`, form);
    },
  });
}

getElement("file").onchange = ({ target }) => {
  inspectFile(target.files[0]);
  target.value = ""; // otherwise choosing the same file again fires no event
};
getElement("category").onchange = () => inspectFile(currentFile);
getElement("opacity").oninput = ({ target }) => {
  for (const id of ["heat", "outlines"]) getElement(id).style.opacity = target.value;
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  inspectFile(event.dataTransfer.files[0]);
};
