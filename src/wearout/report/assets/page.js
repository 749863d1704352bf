// Puts each chart in its figure, and runs the page's menu and buttons. chart.js does the drawing.
"use strict";
// Half of an A4 page, in pixels. A browser does not lay out the paper until after "beforeprint".
const PRINT_WIDTH = 320;
// How many pixels of a saved image stand for one of the screen.
const IMAGE_SCALE = 3;
// How near a mark the pointer must be, in pixels, to show its figures.
const TIP_REACH = 24;

// A figure's chart, and the view that the reader has chosen.
function contentsOf(figure) {
  const chart = JSON.parse(figure.querySelector("script").textContent);
  return [chart, chart.views[figure.querySelector("select")?.selectedIndex ?? 0]];
}

let printing = false;

function draw(figure) {
  const [chart, view] = contentsOf(figure), plot = figure.querySelector(".plot");
  const width = printing ? PRINT_WIDTH : plot.clientWidth, state = `${width} ${view.name}`;
  if (!width || figure.dataset.drawn === state) return;
  figure.dataset.drawn = state;
  figure.querySelector("figcaption p").textContent = view.caption;
  const keys = view.series.map((series) => {
    const key = document.createElement("span");
    key.textContent = series.name;
    key.style.setProperty("--colour", colourOf(chart, series));
    return key;
  });
  const needsLegend = chart.views.some((each) => each.series.length > 1);
  figure.querySelector(".legend").replaceChildren(...(needsLegend ? keys : []));
  plot.replaceChildren(plotOf(chart, view, width, parseInt(plot.style.height)));
}

// Shows the figures of the mark that is nearest to the pointer or the finger.
function showTip({ currentTarget: plot, clientX: x, clientY: y }) {
  const distance = (mark) => {
    const box = mark.getBoundingClientRect();
    return Math.hypot(Math.max(box.left - x, x - box.right, 0), Math.max(box.top - y, y - box.bottom, 0));
  };
  const [nearest] = [...plot.querySelectorAll("[data-tip]")].sort((a, b) => distance(a) - distance(b));
  tip.hidden = !nearest || distance(nearest) > TIP_REACH;
  if (tip.hidden) return;
  tip.textContent = nearest.dataset.tip;
  tip.style.left = `${Math.max(0, Math.min(x + 12, document.documentElement.clientWidth - tip.offsetWidth))}px`;
  tip.style.top = `${Math.max(0, y - tip.offsetHeight - 12)}px`;
}

// The chart as a PNG's data URL. Its title carries the page's warnings, because it will be seen without the page.
async function imageOf(figure) {
  const [chart, view] = contentsOf(figure);
  const flags = [chart.views.length > 1 && view.name, chart.raw && "raw rates", "simulated" in document.body.dataset && "simulated data"].filter(Boolean);
  const title = chart.title + (flags.length ? ` (${flags.join("; ")})` : "");
  const slide = slideOf(chart, view, title, Math.max(parseInt(figure.querySelector(".plot").style.height), 300));
  const image = new Image(), canvas = document.createElement("canvas");
  image.src = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(slide))}`;
  await image.decode();
  [canvas.width, canvas.height] = [IMAGE_SCALE * image.width, IMAGE_SCALE * image.height];
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

async function save(figure, format) {
  const link = document.createElement("a");
  link.download = `${figure.dataset.file}.${format}`;
  // The byte order mark tells Excel that the file is UTF-8.
  link.href = format === "png" ? await imageOf(figure) : `data:text/csv;charset=utf-8,${encodeURIComponent(`\ufeff${contentsOf(figure)[0].csv}`)}`;
  link.click();
}

// The Clipboard API is refused in a notebook's sandboxed frame and over plain HTTP; copying a selection is not.
function copy(button) {
  getSelection().selectAllChildren(button.previousElementSibling);
  button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

// Opens the section that the address names, and moves the keyboard's focus there.
function goToSection() {
  const section = document.getElementById(location.hash.slice(1));
  if (!section) return;
  section.querySelector("details")?.setAttribute("open", "");
  section.focus({ preventScroll: true });
  section.scrollIntoView();
}

const figures = [...document.querySelectorAll("figure.chart")], tip = document.querySelector(".tip");
let closedBeforePrinting = [];

function setPrinting(starts) {
  if (starts === printing) return;
  printing = starts;
  if (starts) closedBeforePrinting = document.querySelectorAll("details:not([open])");
  closedBeforePrinting.forEach((details) => (details.open = starts));
  figures.forEach(draw);
}

// A chart is drawn when it gets a width: before the page is first painted, or when its appendix is opened.
const resizing = new ResizeObserver((entries) => entries.forEach((entry) => draw(entry.target.closest("figure"))));
for (const figure of figures) {
  const plot = figure.querySelector(".plot");
  resizing.observe(plot);
  plot.onpointermove = plot.onclick = showTip;
  plot.onmouseleave = () => (tip.hidden = true);
  figure.querySelector("select")?.addEventListener("change", () => draw(figure));
  figure.querySelectorAll("[data-save]").forEach((button) => (button.onclick = () => save(figure, button.dataset.save)));
}
document.querySelectorAll(".copy").forEach((button) => (button.onclick = () => copy(button)));
for (const link of document.querySelectorAll("nav a")) {
  // In a notebook's frame, following the link itself would load the notebook.
  link.onclick = (event) => {
    event.preventDefault();
    location.hash = link.getAttribute("href");
    goToSection();
  };
}
addEventListener("hashchange", goToSection);
addEventListener("scroll", () => (tip.hidden = true));
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", (query) => setPrinting(query.matches));
goToSection();
