import { bindKeys, callApi, getElement } from "./common.js";
import { describeMark, MarkingPanel } from "./marking.js";
import { Viewer } from "./viewer.js";

const MARK_TIMEOUT_SECONDS = 60;

function setUpQueue(queue) {
  const defectTypes = JSON.parse(queue.dataset.defectTypes);
  const items = [...queue.children].map((element) => {
    const path = `/console/results/${encodeURIComponent(element.dataset.id)}`;
    return {
      element,
      path,
      name: element.dataset.uri.split("/").at(-1),
      imageKey: `${element.dataset.content}/${element.dataset.category}`,
      mark: JSON.parse(element.dataset.mark),
      defectTypes: defectTypes[element.dataset.category],
      send: (body) => callApi(`${path}/mark`, body, MARK_TIMEOUT_SECONDS),
    };
  });
  const viewer = new Viewer();
  const panel = new MarkingPanel(viewer, handleMarkChange);
  let currentItem;

  function renderMark({ element, mark }) {
    element.dataset.label = mark?.label ?? "";
    element.querySelector(".mark").textContent = describeMark(mark);
  }

  function handleMarkChange(item, kind) {
    // Files with the same content share one mark.
    for (const other of items.filter(({ imageKey }) => imageKey === item.imageKey)) renderMark(Object.assign(other, { mark: item.mark }));
    if (kind !== "mark") showItem(item);
    else if (item === items.at(-1)) panel.dropQueuedActions(); // they were meant for a further image
    else moveBy(1);
  }

  function moveBy(offset) {
    showItem(items[items.indexOf(currentItem) + offset] ?? currentItem);
  }

  function showItem(item) {
    if (item === currentItem) return;
    const isFirstItem = !currentItem;
    currentItem?.element.removeAttribute("aria-current");
    currentItem = item;
    const { element } = item;
    element.ariaCurrent = "true";
    // Scrolls only the list: scrollIntoView would move the image off a narrow screen.
    queue.scrollTop = element.offsetTop - (queue.clientHeight - element.offsetHeight) / 2;
    getElement("name").textContent = element.dataset.uri;
    getElement("shown-verdict").replaceChildren(element.querySelector(".chip").cloneNode(true));
    panel.setTarget(item);
    loadLayers(item);
    if (!isFirstItem) getElement("viewer").scrollIntoView({ block: "nearest" });
  }

  /** The layers stay hidden until they load, so that the previous image is never shown for this one. */
  function loadLayers(item) {
    const [image, overlay, status] = ["shown", "overlay", "viewer-status"].map(getElement);
    const hasOverlay = item.element.dataset.verdict !== "pass";
    const regions = hasOverlay ? callApi(`${item.path}/regions`).catch(() => []) : [];
    image.hidden = overlay.hidden = true;
    Object.assign(status, { hidden: false, textContent: "Loading…" });
    viewer.setRegions([]);
    viewer.fitImage();
    overlay.onload = () => {
      overlay.hidden = false;
      if (image.hidden) viewer.setImageSize(overlay.naturalWidth, overlay.naturalHeight);
    };
    image.onload = async () => {
      image.hidden = false;
      status.hidden = true;
      viewer.setImageSize(image.naturalWidth, image.naturalHeight);
      const loadedRegions = await regions;
      if (item === currentItem) viewer.setRegions(loadedRegions);
    };
    image.onerror = () => (status.textContent = "The original image cannot be read. If you have a copy, mark it in Try it.");
    image.src = `${item.path}/image`;
    if (hasOverlay) overlay.src = `${item.path}/overlay`;
    else overlay.removeAttribute("src");
  }

  function toggleHeatMap() {
    const isOff = getElement("canvas").classList.toggle("plain");
    getElement("original").lastElementChild.textContent = isOff ? "Heat map on" : "Heat map off";
  }

  for (const item of items) {
    renderMark(item);
    item.element.onclick = () => panel.enqueueAction(() => showItem(item));
  }
  getElement("original").onclick = toggleHeatMap;
  bindKeys({ o: toggleHeatMap });
  const enqueueMove = (offset) => () => panel.enqueueAction(() => moveBy(offset));
  bindKeys({ arrowdown: enqueueMove(1), arrowup: enqueueMove(-1) }, { allowRepeat: true });
  showItem(items[0]);
}

getElement("filters").onchange = () => getElement("filters").submit();
if (getElement("queue")) setUpQueue(getElement("queue"));
