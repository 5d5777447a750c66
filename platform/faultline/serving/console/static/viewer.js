// Zooms and pans the image layers of the `viewer` macro, and draws boxes on them.
// A box is [left, top, right, bottom], and a point is [x, y], in fractions of the image.

import { bindKeys, createSvgElement, getElement } from "./common.js";

const MAX_SCALE = 8; // screen pixels per image pixel
const ZOOM_STEP = 1.5;
const MIN_BOX_PIXELS = 5; // on the screen; a shorter drag is a click
const OUTLINE_MARGIN_PIXELS = 6; // on the screen, so that an outline never covers its defect

const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
const createRect = ([x, y, right, bottom], className = "") =>
  createSvgElement("rect", { x, y, width: right - x, height: bottom - y, class: className });

export class Viewer {
  /** Called with each box that is drawn. */
  onBoxDrawn = () => {};

  #stage = getElement("viewer");
  #layers = getElement("canvas");
  #size = [1, 1]; // of the image, in pixels
  #zoom = 1; // 1 fits the stage
  #centre = [0.5, 0.5]; // the point in the middle of the stage
  #regions = [];
  #nextRegionIndex = 0;
  #boxes = [];
  #pointers = new Map(); // the last event of each pressed pointer
  #dragStart = null; // a point, while a box is being drawn

  constructor() {
    const actions = {
      "zoom-in": () => this.#zoomBy(ZOOM_STEP),
      "zoom-out": () => this.#zoomBy(1 / ZOOM_STEP),
      "zoom-fit": () => this.fitImage(),
      "zoom-region": () => this.#zoomToNextRegion(),
      draw: () => (getElement("draw").ariaPressed = this.#stage.classList.toggle("drawing")),
    };
    for (const [id, action] of Object.entries(actions)) getElement(id).onclick = action;
    bindKeys({ "+": actions["zoom-in"], "=": actions["zoom-in"], "-": actions["zoom-out"] }, { allowRepeat: true });
    bindKeys({ 0: actions["zoom-fit"], z: actions["zoom-region"], b: actions.draw });
    this.#stage.addEventListener("wheel", (event) => {
      if (this.#zoom === 1 && event.deltaY > 0) return; // scrolls the page
      event.preventDefault();
      this.#zoomBy(Math.exp(-clamp(event.deltaY, -100, 100) / 300), this.#getPoint(event));
    }, { passive: false });
    this.#stage.onpointerdown = (event) => this.#startDrag(event);
    this.#stage.onpointermove = (event) => this.#continueDrag(event);
    this.#stage.onpointerup = this.#stage.onpointercancel = (event) => this.#endDrag(event);
    new ResizeObserver(() => this.#render()).observe(this.#stage);
  }

  setImageSize(width, height) {
    this.#size = [width, height];
    this.#render();
  }

  /** `regions` have x, y, width and height in the image's pixels. */
  setRegions(regions) {
    this.#regions = regions;
    this.#nextRegionIndex = 0;
    getElement("zoom-region").hidden = !regions.length;
    this.#render();
  }

  setBoxes(boxes) {
    this.#boxes = boxes;
    this.#render();
  }

  fitImage() {
    this.#zoom = 1;
    this.#render();
  }

  #getFitScale() {
    return Math.min(this.#stage.clientWidth / this.#size[0], this.#stage.clientHeight / this.#size[1]);
  }

  #getPoint({ clientX, clientY }) {
    const { left, top, width, height } = this.#layers.getBoundingClientRect();
    return [clamp((clientX - left) / width, 0, 1), clamp((clientY - top) / height, 0, 1)];
  }

  #getDraggedBox(event) {
    const end = this.#getPoint(event);
    return [Math.min, Math.max].flatMap((select) => end.map((value, axis) => +select(value, this.#dragStart[axis]).toFixed(5)));
  }

  #getRegionBox({ x, y, width, height }, margin) {
    return [x - margin, y - margin, x + width + margin, y + height + margin].map((value, index) => value / this.#size[index % 2]);
  }

  /** `anchor` keeps its position on the screen. */
  #zoomBy(factor, anchor = this.#centre) {
    const zoom = clamp(this.#zoom * factor, 1, Math.max(2, MAX_SCALE / this.#getFitScale()));
    this.#centre = this.#centre.map((value, axis) => anchor[axis] + ((value - anchor[axis]) * this.#zoom) / zoom);
    this.#zoom = zoom;
    this.#render();
  }

  #zoomToNextRegion() {
    if (!this.#regions.length) return;
    const [left, top, right, bottom] = this.#getRegionBox(this.#regions[this.#nextRegionIndex++ % this.#regions.length], 0);
    this.#centre = [(left + right) / 2, (top + bottom) / 2];
    this.#zoomBy(0.6 / Math.max(right - left, bottom - top) / this.#zoom);
  }

  #startDrag(event) {
    if (event.button !== 0) return;
    this.#stage.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, event);
    const hasNothingToPan = this.#zoom === 1 && event.pointerType !== "touch";
    const isDrawing = event.shiftKey || hasNothingToPan || this.#stage.classList.contains("drawing");
    this.#dragStart = isDrawing && this.#pointers.size === 1 ? this.#getPoint(event) : null;
  }

  #continueDrag(event) {
    const previous = this.#pointers.get(event.pointerId);
    if (!previous) return;
    this.#pointers.set(event.pointerId, event);
    if (this.#dragStart) return this.#render(this.#getDraggedBox(event));
    const other = [...this.#pointers.values()].find((pointer) => pointer !== event);
    if (other) {
      const measureDistance = ({ clientX, clientY }) => Math.hypot(clientX - other.clientX, clientY - other.clientY) || 1;
      return this.#zoomBy(measureDistance(event) / measureDistance(previous), this.#getPoint(other));
    }
    const { width, height } = this.#layers.getBoundingClientRect();
    this.#centre = [this.#centre[0] - (event.clientX - previous.clientX) / width, this.#centre[1] - (event.clientY - previous.clientY) / height];
    this.#render();
  }

  #endDrag(event) {
    this.#pointers.delete(event.pointerId);
    const box = this.#dragStart && event.type === "pointerup" && this.#getDraggedBox(event);
    this.#dragStart = null;
    const { width, height } = this.#layers.getBoundingClientRect();
    if (box && Math.min((box[2] - box[0]) * width, (box[3] - box[1]) * height) >= MIN_BOX_PIXELS) this.onBoxDrawn(box);
    this.#render();
  }

  #render(draggedBox) {
    const scale = this.#zoom * this.#getFitScale();
    if (!scale) return; // the stage is hidden
    const stageSize = [this.#stage.clientWidth, this.#stage.clientHeight];
    const shownSize = this.#size.map((length) => length * scale);
    this.#centre = this.#centre.map((value, axis) => {
      const limit = Math.min(0.5, stageSize[axis] / shownSize[axis] / 2);
      return clamp(value, limit, 1 - limit);
    });
    const [left, top] = this.#centre.map((value, axis) => stageSize[axis] / 2 - value * shownSize[axis]);
    Object.assign(this.#layers.style, { left: `${left}px`, top: `${top}px`, width: `${shownSize[0]}px`, height: `${shownSize[1]}px` });
    this.#layers.classList.toggle("magnified", scale >= 4);
    this.#stage.classList.toggle("zoomed", this.#zoom > 1);
    getElement("zoom-fit").textContent = `${Math.round(100 * scale)}%`;
    const outlines = this.#regions.map((region) => this.#getRegionBox(region, OUTLINE_MARGIN_PIXELS / scale));
    getElement("outlines").replaceChildren(...outlines.flatMap((box) => [createRect(box, "halo"), createRect(box)]));
    getElement("boxes").replaceChildren(...[...this.#boxes, draggedBox].filter(Boolean).map((box) => createRect(box)));
  }
}
