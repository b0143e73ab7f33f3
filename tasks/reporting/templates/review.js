const MIN_RANGE_S = 0.1, SEEK_STEP_S = 0.1;
const getElement = id => document.getElementById(id);
const { results, labels, colours, order } = JSON.parse(getElement("data").textContent);
const clip = getElement("clip");
const comparators = {
  score: (a, b) => b.score - a.score,
  uncertain: (a, b) => Math.abs(a.score - 0.5) - Math.abs(b.score - 0.5),
  video: (a, b) => a.video.localeCompare(b.video) || a.start_s - b.start_s,
};
let visibleResults = [], selected;

// A decision has any of: accepted, and the label, start_s and stop_s that override the result's.
const getStorageKey = result => `tubeflow-review-${result.key}`;
const applyDecision = result => ({ ...result, ...result.decision });

function accessStorage(operation) {
  try {
    return operation(localStorage);
  } catch {
    getElement("storage-error").hidden = false;
  }
}

function loadDecisions() {
  for (const result of results) {
    result.decision = accessStorage(storage => JSON.parse(storage.getItem(getStorageKey(result)))) ?? {};
  }
}

function saveDecision(decision) {
  selected.decision = decision;
  accessStorage(storage => storage.setItem(getStorageKey(selected), JSON.stringify(decision)));
  updateResult(selected);
  updatePlayer();
}

function decideAndAdvance(changes) {
  saveDecision({ ...selected.decision, ...changes });
  moveSelection(1);
}

function trimRange(name) {
  const range = { ...applyDecision(selected), [name]: +(selected.clip_start_s + clip.currentTime).toFixed(3) };
  // A bound that crosses the other one moves that one to the end of the clip.
  if (range.stop_s - range.start_s < MIN_RANGE_S) {
    Object.assign(range, name === "start_s" ? { stop_s: selected.clip_stop_s } : { start_s: selected.clip_start_s });
  }
  const { start_s, stop_s } = range;
  const overlapsResult = start_s < selected.stop_s && stop_s > selected.start_s;
  if (overlapsResult && stop_s - start_s >= MIN_RANGE_S) saveDecision({ ...selected.decision, start_s, stop_s });
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatTime(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${(tenths % 600 / 10).toFixed(1).padStart(4, "0")}`;
}

function describeResult({ video, actor_id, start_s, stop_s }) {
  return `${video} · actor ${actor_id} · ${formatTime(start_s)} to ${formatTime(stop_s)}`;
}

function positionBar(bar, start, stop, length) {
  Object.assign(bar.style, { left: `${100 * start / length}%`, width: `${100 * (stop - start) / length}%` });
}

function updateResult(result) {
  const current = applyDecision(result), { row, bar } = result;
  const state = { true: "accepted", false: "rejected" }[current.accepted] ?? "";
  bar.className = `${state} ${result === selected ? "selected" : ""}`;
  row.className = `result ${bar.className}`;
  row.replaceChildren(
    createElement("span", {}, `${state} ${result.score.toFixed(2)}`), current.label,
    createElement("small", {}, describeResult(current)),
  );
  bar.title = bar.textContent = `${current.label} ${result.score.toFixed(2)}`;
  positionBar(bar, current.start_s, current.stop_s, Math.max(result.duration_s, result.clip_stop_s));
}

function updatePlayer() {
  const countDecisions = value => results.filter(result => result.decision.accepted === value).length;
  const [acceptedCount, rejectedCount] = [true, false].map(countDecisions);
  getElement("progress").textContent =
    `${visibleResults.length} of ${results.length} shown · ${acceptedCount} accepted · ${rejectedCount} rejected`;
  getElement("download").disabled = !(acceptedCount + rejectedCount);
  getElement("player").style.visibility = selected ? "" : "hidden";
  if (!selected) return;
  const current = applyDecision(selected), offset = selected.clip_start_s;
  getElement("caption").replaceChildren(
    createElement("b", {}, `${current.label} ${current.score.toFixed(2)}`), ` · ${describeResult(current)}`,
  );
  positionBar(getElement("range"), current.start_s - offset, current.stop_s - offset, selected.clip_stop_s - offset);
}

function selectResult(result) {
  const previous = selected;
  selected = result;
  for (const changed of [previous, result]) if (changed) updateResult(changed);
  getElement("relabel-form").hidden = true;
  updatePlayer();
  if (!result) return;
  const list = getElement("results");
  list.scrollTop = result.row.offsetTop - list.clientHeight / 3;
  if (result === previous) return;
  showClipError(result.error);
  if (result.error) return;
  clip.src = result.clip;
  clip.currentTime = Math.max(applyDecision(result).start_s - result.clip_start_s, 0);
  playClip();
}

function playClip() {
  clip.play().catch(() => {});  // Selecting another result aborts this request.
}

function showClipError(message) {
  clip.hidden = Boolean(message);
  Object.assign(getElement("clip-error"), { hidden: !message, textContent: `No clip. ${message}` });
  for (const id of ["pause", "trim-start", "trim-stop"]) getElement(id).disabled = Boolean(message);
}

function moveSelection(step) {
  selectResult(visibleResults[visibleResults.indexOf(selected) + step] ?? selected);
}

function buildTimeline([video, videoResults]) {
  const lanes = [];
  for (const result of videoResults.toSorted(comparators.video)) {
    const lane = lanes.find(candidate => candidate.at(-1).stop_s <= result.start_s);
    lane ? lane.push(result) : lanes.push([result]);
  }
  const rows = lanes.map(lane => createElement("div", { className: "timeline-row" }, ...lane.map(result => result.bar)));
  return createElement("div", { className: "video" },
    createElement("div", {}, video, createElement("small", {}, formatTime(videoResults[0].duration_s))),
    createElement("div", { className: "timeline" }, ...rows),
  );
}

function applyFilters() {
  const label = getElement("label-filter").value, minScore = +getElement("min-score").value;
  visibleResults = results
    .filter(result => result.score >= minScore && (!label || result.label === label))
    .sort(comparators[getElement("order").value]);
  getElement("results").replaceChildren(...visibleResults.map(result => result.row));
  getElement("timelines").replaceChildren(...[...Map.groupBy(visibleResults, result => result.video)].map(buildTimeline));
  selectResult(visibleResults.find(result => result.decision.accepted === undefined) ?? visibleResults[0]);
}

function formatCell(value) {
  if (typeof value !== "string") return value;
  // An apostrophe keeps a spreadsheet from evaluating a name as a formula. finetune removes it.
  return `"${value.replace(/^('*[=+\-@\t\r])/, "'$1").replaceAll('"', '""')}"`;
}

function downloadDecisions() {
  const columns = ["video", "start_s", "stop_s", "label", "actor_id", "accepted"];
  const rows = results.filter(result => "accepted" in result.decision).flatMap(result => {
    const current = applyDecision(result);
    // A new label also rejects the original one.
    return current.label === result.label ? [current] : [{ ...current, label: result.label, accepted: false }, current];
  });
  const lines = [columns, ...rows.map(row => columns.map(name => formatCell(row[name])))];
  const file = new Blob(["\ufeff", lines.map(cells => `${cells.join(",")}\r\n`).join("")], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(file), download: "review.csv" }).click();
}

function handleKey(event) {
  if (event.key === "Escape") getElement("relabel-form").hidden = true;
  if (!selected || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, form *")) return;
  const key = event.key.toLowerCase(), seekDirection = { arrowleft: -1, arrowright: 1 }[key];
  const button = [...document.querySelectorAll("[data-key]")].find(candidate => candidate.dataset.key === key);
  if (!button && !seekDirection) return;
  event.preventDefault();
  if (button) return button.click();
  clip.pause();
  clip.currentTime += seekDirection * SEEK_STEP_S;
}

function updateCursor() {
  if (selected) getElement("cursor").style.left = `${100 * clip.currentTime / (selected.clip_stop_s - selected.clip_start_s)}%`;
}

const clickHandlers = {
  accept: () => decideAndAdvance({ accepted: true }),
  reject: () => decideAndAdvance({ accepted: false }),
  clear: () => saveDecision({}),
  pause: () => clip.paused ? playClip() : clip.pause(),
  "trim-start": () => trimRange("start_s"),
  "trim-stop": () => trimRange("stop_s"),
  previous: () => moveSelection(-1),
  next: () => moveSelection(1),
  download: downloadDecisions,
  relabel() {
    getElement("relabel-form").hidden = false;
    getElement("new-label").select();
    getElement("new-label").focus();
  },
  scrubber(event) {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    clip.pause();
    clip.currentTime = (event.clientX - left) / width * (selected.clip_stop_s - selected.clip_start_s);
  },
};
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
for (const id of ["label-filter", "min-score", "order"]) {
  getElement(id).onchange = event => { event.target.blur(); applyFilters(); };
}
getElement("relabel-form").onsubmit = event => {
  event.preventDefault();
  document.activeElement.blur();
  decideAndAdvance({ accepted: true, label: getElement("new-label").value.trim() });
};
clip.ontimeupdate = updateCursor;
clip.onplay = clip.onpause = () => { getElement("pause").firstChild.data = clip.paused ? "Play " : "Pause "; };
clip.onerror = () => showClipError(`${selected.clip} is missing, or this browser cannot play H.264.`);
document.onkeydown = handleKey;
window.onstorage = () => { loadDecisions(); results.forEach(updateResult); updatePlayer(); };

for (const label of labels) for (const id of ["label-filter", "labels"]) getElement(id).append(new Option(label, label));
getElement("order").value = order;
loadDecisions();
for (const result of results) {
  const onclick = () => { selectResult(result); getElement("player").scrollIntoView({ block: "nearest" }); };
  Object.assign(result, { row: createElement("button", { onclick }), bar: createElement("i", { onclick }) });
  result.bar.style.setProperty("--c", colours[labels.indexOf(result.label)]);
  updateResult(result);
}
applyFilters();
