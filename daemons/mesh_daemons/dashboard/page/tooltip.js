// The one note that follows the pointer.

import { show } from "./dom.js";

const GAP = 14;
const note = document.getElementById("tooltip");

export function showTooltip({ clientX: x, clientY: y }, ...content) {
  show(note, content);
  note.hidden = false;
  const fits = x + GAP + note.offsetWidth < innerWidth;
  note.style.left = `${fits ? x + GAP : x - GAP - note.offsetWidth}px`;
  note.style.top = `${Math.min(y + GAP, innerHeight - GAP - note.offsetHeight)}px`;
}

export function hideTooltip() {
  note.hidden = true;
}
