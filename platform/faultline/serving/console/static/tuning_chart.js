// The error rate of each source of labelled images, as a function of the threshold.

import { createElement, createSvgElement, fillTable, getElement } from "./common.js";

const GOOD_COLOURS = ["#1d5fc2", "#0d8a72", "#6a3fb5", "#4aa8e0"];
const DEFECT_COLOURS = ["#c62b2b", "#d97700", "#8a5a44"];
const MARGIN = { left: 40, right: 10, top: 20, bottom: 36 };
const CURVE_POINT_COUNT = 300;

export const formatPercent = (fraction) => `${(100 * fraction).toFixed(fraction > 0 && fraction < 0.1 ? 1 : 0)}%`;

/** Good images at or above `threshold`, or defects below it. */
const countErrors = ({ scores, is_defective }, threshold) => scores.filter((score) => score < threshold === is_defective).length;

function getCurveStyle(source, sources) {
  const colours = source.is_defective ? DEFECT_COLOURS : GOOD_COLOURS;
  const index = sources.filter((other) => other.is_defective === source.is_defective).indexOf(source);
  return { class: source.is_defective ? "curve defective" : "curve", stroke: colours[index % colours.length] };
}

/** `range` has the logarithms of the lowest and highest threshold, as `min` and `max`. */
export function drawChart(sources, thresholds, range) {
  const chart = getElement("chart");
  const [left, right, top, bottom] = [MARGIN.left, chart.clientWidth - MARGIN.right, MARGIN.top, chart.clientHeight - MARGIN.bottom];
  const toX = (threshold) => left + ((right - left) * (Math.log(threshold) - range.min)) / (range.max - range.min);
  const toY = (fraction) => bottom - (bottom - top) * fraction;
  const createLabel = (x, y, anchor, text) => createSvgElement("text", { x, y, "text-anchor": anchor }, text);
  const levels = Array.from({ length: CURVE_POINT_COUNT + 1 }, (_, index) => Math.exp(range.min + ((range.max - range.min) * index) / CURVE_POINT_COUNT));
  const ticks = [0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10].filter((tick) => toX(tick) >= left && toX(tick) <= right);
  chart.replaceChildren(
    ...[0, 0.25, 0.5, 0.75, 1].flatMap((fraction) => [
      createSvgElement("line", { x1: left, x2: right, y1: toY(fraction), y2: toY(fraction) }),
      createLabel(left - 5, toY(fraction) + 4, "end", formatPercent(fraction)),
    ]),
    ...ticks.map((tick) => createLabel(toX(tick), bottom + 15, "middle", tick)),
    createLabel((left + right) / 2, bottom + 31, "middle", "threshold, as a multiple of the automatic one"),
    ...sources.filter(({ scores }) => scores.length).map((source) => {
      const points = levels.map((level) => `${toX(level)},${toY(countErrors(source, level) / source.scores.length)}`);
      return createSvgElement("polyline", { ...getCurveStyle(source, sources), points: points.join(" ") });
    }),
    ...[["review", -5, "end"], ["reject", 5, "start"]].flatMap(([name, offset, anchor]) => {
      const x = toX(thresholds[name]);
      return [createSvgElement("line", { class: name, x1: x, x2: x, y1: 6, y2: bottom }), createLabel(x + offset, 13, anchor, name)];
    }),
  );
}

/** The chart's legend, with each source's error counts at the two thresholds. */
export function fillSourceTable(sources, thresholds) {
  const rows = sources.map((source) => {
    const { scores, total, trained_on, label, is_defective } = source;
    const key = createSvgElement("svg", { width: 22, height: 10 }, createSvgElement("path", { ...getCurveStyle(source, sources), d: "M0 5h22" }));
    const omissions = [
      trained_on && `${trained_on} of ${total} left out, since the model trained on them`,
      scores.length < total - trained_on && `${scores.length} of ${total - trained_on} scored`,
    ].filter(Boolean);
    const describeErrors = (threshold, outcome) => (scores.length ? `${countErrors(source, threshold)} of ${scores.length} ${outcome}` : "–");
    return [
      createElement("span", {}, key, label, createElement("small", {}, omissions.length ? ` (${omissions.join("; ")})` : "")),
      describeErrors(thresholds.reject, is_defective ? "missed" : "rejected"),
      describeErrors(thresholds.review, is_defective ? "passed" : "not passed"),
    ];
  });
  fillTable(getElement("sources").tBodies[0], rows, 1);
}
