import { callApi, fillTable, getElement, showError } from "./common.js";
import { drawChart, fillSourceTable, formatPercent } from "./tuning_chart.js";
import { Viewer } from "./viewer.js";

const THRESHOLD_NAMES = ["reject", "review"];
const category = getElement("category").value;
const viewer = new Viewer();
let state; // the champion's settings, as the server last reported them
let edits = {}; // only these are sent, so that the other settings stay automatic; a null threshold is automatic
let maskUrl;

/** Review is capped at reject only here, so that it returns to its value when reject does. */
function getThresholds() {
  const [reject, review] = THRESHOLD_NAMES.map((name) =>
    `${name}_threshold` in edits ? (edits[`${name}_threshold`] ?? state.automatic[name]) : state.thresholds[name]);
  return { reject, review: Math.min(review, reject), isReviewCapped: review > reject };
}

function getSliderRange() {
  const goodScores = state.sources.filter((source) => !source.is_defective).flatMap((source) => source.scores);
  const lowest = Math.min(Math.max(0.02, Math.min(...goodScores)), state.thresholds.review, state.automatic.review);
  return { min: Math.log(lowest / 1.1), max: Math.log(Math.max(4, 1.5 * state.thresholds.reject)) };
}

function renderSettings() {
  const thresholds = getThresholds();
  const range = getSliderRange();
  drawChart(state.sources, thresholds, range);
  fillSourceTable(state.sources, thresholds);
  for (const name of THRESHOLD_NAMES) {
    Object.assign(getElement(name), range, { value: Math.log(thresholds[name]) });
    getElement(`${name}-value`).value = thresholds[name].toFixed(2);
  }
  getElement("accept-label").hidden = !THRESHOLD_NAMES.some((name) => thresholds[name] < state.automatic[name] - 1e-6);
  getElement("apply").disabled = getElement("discard").disabled = !Object.keys(edits).length;
  getElement("mask").hidden = !maskUrl;
  if (maskUrl) getElement("mask").src = maskUrl;
  viewer.setBoxes(edits.roi_boxes ?? state.roi_boxes);
}

function applyEdits(changes) {
  Object.assign(edits, changes);
  renderSettings();
}

function discardEdits() {
  edits = {};
  maskUrl = state.mask;
  getElement("area").value = state.min_defect_area;
  getElement("accept-rates").checked = false;
  renderSettings();
}

function renderDecision(decision) {
  const rates = decision?.judgement.rates ?? [];
  getElement("rates").hidden = !rates.length;
  getElement("outcome").textContent = "";
  if (!decision) return;
  const { challenger, promoted, judgement, who, when } = decision;
  const outcome = !promoted ? "is refused" : challenger === state.version ? "is champion, and live" : "was promoted";
  const current = challenger === state.version ? "" : ` Version ${state.version} is live.`;
  const submission = who ? ` Submitted by ${who}, ${new Date(when).toLocaleString()}.` : "";
  getElement("outcome").textContent = `Version ${challenger} ${outcome}. ${judgement.reasons.join(" ")}${current}${submission}`;
  const formatRates = (model) => (model ? `${formatPercent(model.rejected)} / ${formatPercent(model.stopped)}` : "–");
  fillTable(getElement("rates").tBodies[0], rates.map((row) => [row.group, row.images, formatRates(row.champion), formatRates(row.challenger)]), 1);
}

async function loadState() {
  state = await callApi(`/console/tuning?${new URLSearchParams({ category })}`);
  getElement("tuning").hidden = false;
  getElement("version").textContent = `version ${state.version}`;
  getElement("promise").textContent = state.promise;
  getElement("region-settings").hidden = !state.has_regions;
  Object.assign(getElement("reference"), { src: state.reference ?? "", hidden: !state.reference });
  viewer.setImageSize(...state.size);
  discardEdits();
  renderDecision(state.last_decision);
}

async function submitEdits() {
  const body = { category, who: getElement("who").value, expected_version: state.version, ...edits };
  const { reject, isReviewCapped } = getThresholds();
  if (isReviewCapped) body.review_threshold = reject;
  body.accept_rates = !getElement("accept-label").hidden && getElement("accept-rates").checked;
  showError(null);
  getElement("tuning").inert = true;
  getElement("rates").hidden = true;
  getElement("outcome").textContent = "The gate is comparing the two versions…";
  try {
    const result = await callApi("/console/tuning", body);
    if (result.challenger === result.champion) {
      getElement("outcome").textContent = "These settings equal the champion's. Nothing has changed.";
    } else if (result.promoted) {
      await loadState();
    } else {
      renderDecision(result); // the edits stay, to be corrected
    }
  } catch (error) {
    getElement("outcome").textContent = "";
    showError(error.message);
  }
  getElement("tuning").inert = false;
  getElement("outcome").scrollIntoView({ block: "nearest" });
}

function readMask({ target }) {
  const reader = new FileReader();
  reader.onload = () => {
    maskUrl = reader.result;
    applyEdits({ mask: reader.result.split(",")[1] });
  };
  if (target.files[0]) reader.readAsDataURL(target.files[0]);
  target.value = "";
}

for (const name of THRESHOLD_NAMES) {
  getElement(name).oninput = ({ target }) => applyEdits({ [`${name}_threshold`]: +Math.exp(target.value).toFixed(3) });
}
viewer.onBoxDrawn = (box) => applyEdits({ roi_boxes: [...(edits.roi_boxes ?? state.roi_boxes), box] });
getElement("automatic").onclick = () => applyEdits({ reject_threshold: null, review_threshold: null });
getElement("area").oninput = ({ target }) => applyEdits({ min_defect_area: +target.value });
getElement("mask-file").onchange = readMask;
getElement("clear").onclick = () => {
  maskUrl = null;
  applyEdits({ roi_boxes: [], mask: null });
};
getElement("discard").onclick = discardEdits;
getElement("apply").onclick = submitEdits;
getElement("category").onchange = ({ target }) => (location.search = new URLSearchParams({ category: target.value }));
new ResizeObserver(() => state && renderSettings()).observe(getElement("tuning"));

await loadState().catch((error) => showError(error.message));
getElement("loading").hidden = true;
