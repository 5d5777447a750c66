// The `marking_panel` macro: marks the shown image, with an optional type, box and note.
//
// A target is an image that can be marked:
//   name         shown in error messages
//   mark         its current mark, or null
//   defectTypes  the names on the digit keys
//   send(body)   posts a mark request, and returns the new current mark

import { bindKeys, createElement, getElement, isErrorShown, showError } from "./common.js";

export function describeMark(mark) {
  if (!mark) return "";
  const time = new Date(mark.when).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return `${mark.label}${mark.defect_type ? ` (${mark.defect_type})` : ""}, by ${mark.who}, ${time}${mark.note && `: ${mark.note}`}`;
}

function askConfirmation(question) {
  const dialog = getElement("confirmation");
  dialog.querySelector("p").textContent = question;
  dialog.returnValue = "no";
  dialog.onkeydown = (event) => {
    const answer = { y: "yes", escape: "no" }[event.key.toLowerCase()];
    if (answer) dialog.close(answer);
  };
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

export class MarkingPanel {
  #viewer;
  #onChange;
  #target = null;
  #box = null; // drawn on the target, and not yet stored
  #history = []; // { target, when } of each mark made on this page, for undo
  #hasMarked = false;
  #lastAction = Promise.resolve();
  #generation = 0; // an action that was queued in an earlier generation is dropped

  /** `onChange(target, kind)` follows each change of a mark; `kind` is "mark", "undo" or "conflict". */
  constructor(viewer, onChange = () => {}) {
    this.#viewer = viewer;
    this.#onChange = onChange;
    viewer.onBoxDrawn = (box) => {
      this.#box = box;
      this.#render();
    };
    const actions = {
      good: () => this.#enqueueWrite(() => this.#addMark("good")),
      defective: () => this.#enqueueWrite(() => this.#addMark("defective")),
      undo: () => this.#enqueueWrite(() => this.#undoOwnMark()),
      "remove-mark": () => this.#enqueueWrite(() => this.#target.mark && this.#undoMark(this.#target, this.#target.mark.when)),
    };
    for (const [id, action] of Object.entries(actions)) getElement(id).onclick = action;
    const digitKeys = Array.from({ length: 9 }, (_, index) => [index + 1, () => this.#markWithType(index)]);
    bindKeys({
      g: actions.good,
      d: actions.defective,
      u: actions.undo,
      t: () => getElement("defect-type").focus(),
      n: () => getElement("note").focus(),
      ...Object.fromEntries(digitKeys),
    });
    bindKeys({ delete: () => viewer.onBoxDrawn(null) });
  }

  /** A type, box or note that was entered for another target is discarded. */
  setTarget(target) {
    if (target !== this.#target) this.#clearInput();
    this.#target = target;
    this.#render();
  }

  /** Forgets the marks to undo, and the keys that are still queued. */
  reset() {
    this.#history = [];
    this.#hasMarked = false;
    this.dropQueuedActions();
  }

  /** Runs actions one at a time, so that quick keys apply to the images in the order shown. */
  enqueueAction(action) {
    const generation = this.#generation;
    this.#lastAction = this.#lastAction.then(() => generation === this.#generation && action()).catch(reportError);
  }

  dropQueuedActions() {
    this.#generation++;
  }

  #enqueueWrite(action) {
    this.enqueueAction(() => this.#target && !isErrorShown() && action());
  }

  #markWithType(index) {
    this.#enqueueWrite(() => this.#target.defectTypes[index] && this.#addMark("defective", this.#target.defectTypes[index]));
  }

  async #addMark(label, defectType = getElement("defect-type").value.trim()) {
    const target = this.#target;
    const body = { label, note: getElement("note").value, expected_when: target.mark?.when ?? "" };
    if (label === "defective") Object.assign(body, { defect_type: defectType || target.mark?.defect_type, box: this.#box ?? target.mark?.box });
    if (!(await this.#sendRequest(target, body))) return;
    this.#history.push({ target, when: target.mark.when });
    this.#hasMarked = true;
    if (body.defect_type && !target.defectTypes.includes(body.defect_type)) target.defectTypes.push(body.defect_type);
    if (target === this.#target) this.#clearInput();
    this.#notifyChange(target, "mark");
  }

  /** Undoes this page's last mark or, before the first one, the operator's own mark on the shown image. */
  async #undoOwnMark() {
    const { mark } = this.#target;
    if (this.#history.length) {
      const { target, when } = this.#history.at(-1);
      await this.#undoMark(target, when);
    } else if (!this.#hasMarked && mark?.who === getElement("who").value.trim()) {
      await this.#undoMark(this.#target, mark.when);
    }
  }

  async #undoMark(target, when) {
    const isUndone = await this.#sendRequest(target, { label: null, expected_when: when });
    if (isUndone || target.mark?.when !== when) this.#history = this.#history.filter((entry) => entry.when !== when);
    if (isUndone) this.#notifyChange(target, "undo");
  }

  /** Returns whether the request was stored. If not, the queued keys are dropped. */
  async #sendRequest(target, body) {
    try {
      target.mark = await target.send({ ...body, who: getElement("who").value });
      return true;
    } catch (error) {
      this.dropQueuedActions();
      if (error.body?.needs_confirmation) {
        return (await askConfirmation(error.message)) && this.#sendRequest(target, { ...body, confirmed: true });
      }
      if (error.body?.mark !== undefined) {
        target.mark = error.body.mark;
        this.#notifyChange(target, "conflict");
      }
      showError(`Marking is paused. Your change to ${target.name} failed: ${error.message}`);
      return false;
    }
  }

  #notifyChange(target, kind) {
    this.#onChange(target, kind);
    this.#render();
  }

  #clearInput() {
    this.#box = null;
    getElement("note").value = getElement("defect-type").value = "";
  }

  #render() {
    if (!this.#target) return;
    const { mark, defectTypes } = this.#target;
    this.#viewer.setBoxes([this.#box ?? mark?.box]);
    getElement("current-mark").hidden = !mark;
    getElement("current-mark").firstElementChild.textContent = mark ? `Marked ${describeMark(mark)}` : "";
    getElement("defect-types").replaceChildren(
      ...defectTypes.slice(0, 9).map((name, index) =>
        createElement("button", { title: `Mark defective: ${name}`, onclick: () => this.#markWithType(index) }, createElement("kbd", {}, index + 1), ` ${name}`)),
    );
  }
}
