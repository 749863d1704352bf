// Draws each chart from the JSON that chart_data.py embeds, and runs the page's menu and buttons.
"use strict";
const COLOURS = ["#1f5fbf", "#dd7a14", "#1d8a5b", "#b0438f", "#c93c2c", "#14919b", "#7058c9", "#7d6a2b"];
const GREY = "#b9c0ca", SOFT = "#566173", INK = "#1b2430";
// Half of an A4 page, in pixels. A browser does not lay out the paper until after "beforeprint".
const PRINT_WIDTH = 320;
const IMAGE_WIDTH = 960;

// Plotly reads tags and entities in any text that it is given.
const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const wrapped = (text, length) => text.match(new RegExp(`\\S.{0,${length}}(?=\\s|$)|\\S{1,${length}}`, "g")) ?? [""];
const joined = (lines) => lines.map(literal).join("<br>");

// A series keeps its colour in every view of its chart, and the user groups keep theirs in every chart.
function colourOf(chart, series) {
  if (series.dashed) return "#8590a0";
  if (series.name === "All users") return INK;
  const names = new Set(chart.views.flatMap((view) => view.series).map((each) => each.name));
  const group = ["Light", "Medium", "Heavy"].indexOf(series.name);
  return COLOURS[group < 0 ? [...names].indexOf(series.name) % COLOURS.length : group];
}

function hoverText(chart, series, mark) {
  const format = (value) => (chart.unit === "share" ? `${+(100 * value).toPrecision(3)}%` : value.toPrecision(4));
  const interval = mark.low === null || mark.low === mark.high ? "" : ` (${format(mark.low)} to ${format(mark.high)})`;
  return joined([`${series.name}, ${mark.x}`, format(mark.y) + interval, mark.detail].filter(Boolean));
}

// Two traces for each series: its grey marks, then the others.
function traces(chart, view) {
  const isLines = chart.kind === "lines", count = view.series.length;
  const [labelAxis, valueAxis] = isLines ? ["x", "y"] : ["y", "x"];
  const spacing = isLines ? (count > 2 ? Math.min(0.06, 0.4 / count) : 0) : Math.min(0.2, 0.8 / count);
  return view.series.flatMap((series, place) =>
    [true, false].map((faint) => {
      // Every label gets an entry, so that a line breaks where a point is missing or grey.
      const marks = chart.x.map((label) => series.marks.find((mark) => mark.x === label && mark.faint === faint));
      const colour = faint ? GREY : colourOf(chart, series);
      return {
        type: chart.kind === "bars" ? "bar" : "scatter",
        ...(chart.kind === "bars" ? { orientation: "h" } : { mode: isLines && !faint ? "lines+markers" : "markers" }),
        name: literal(series.name),
        showlegend: !faint,
        [labelAxis]: marks.map((_, index) => index + (place - (count - 1) / 2) * spacing),
        [valueAxis]: marks.map((mark) => mark?.y ?? null),
        [`error_${valueAxis}`]: {
          visible: !faint,
          array: marks.map((mark) => (mark ? (mark.high ?? mark.y) - mark.y : 0)),
          arrayminus: marks.map((mark) => (mark ? mark.y - (mark.low ?? mark.y) : 0)),
          color: colour, thickness: 1.3, width: 0,
        },
        line: { color: colour, width: series.dashed ? 1.5 : 2.2, dash: series.dashed ? "dot" : "solid" },
        marker: chart.kind === "bars" ? { color: colour } : { color: colour, size: series.dashed ? 4 : isLines ? 6 : 9 },
        hoverinfo: "text",
        hovertext: marks.map((mark) => (mark ? hoverText(chart, series, mark) : "")),
      };
    }));
}

// Labels under a line chart break in two, or slant if that is not enough. Of many short ones, some are skipped.
function ticksUnderLines(labels, width) {
  const room = (width - 70) / labels.length;
  const cuts = [/^(.*[a-z]-)(.+)$/, /^(\S+) (.+)$/];
  const halves = labels.map((label) => (label.length * 6.5 > room && cuts.map((cut) => label.match(cut)).find(Boolean)?.slice(1)) || [label]);
  const longest = Math.max(...halves.flat().map((line) => line.length));
  const slanted = longest > 5 && longest * 6 > room;
  const every = slanted ? 1 : Math.ceil((longest * 5.8) / room);
  const tickvals = labels.map((_, place) => place).filter((place) => place % every === 0);
  const ticktext = tickvals.map((place) => joined(slanted ? [labels[place]] : halves[place]));
  return { tickvals, ticktext, tickangle: slanted ? -40 : 0, range: [-0.5, labels.length - 0.5] };
}

// Labels beside bars and dots get under half of the width, in as many lines as that takes.
function ticksBesideBars(labels, width) {
  const ticktext = labels.map((label) => joined(wrapped(label, Math.max(Math.round(width / 14), 12))));
  return { tickvals: labels.map((_, place) => place), ticktext, ticklabelstandoff: 6, range: [labels.length - 0.5, -0.5] };
}

function layout(chart, view, width, height) {
  const isLines = chart.kind === "lines";
  const axis = (title, room) => ({
    title: { text: joined(wrapped(title, Math.round(room / 6.5))), font: { size: 12 }, standoff: 8 },
    automargin: true, fixedrange: true, zeroline: false,
  });
  const labels = { ...axis(chart.x_title, isLines ? width : height), showgrid: false, ...(isLines ? ticksUnderLines : ticksBesideBars)(chart.x, width) };
  const values = {
    ...axis(chart.y_title, isLines ? height - 90 : width * 0.6),
    range: [...view.range], gridcolor: "rgba(27, 36, 48, 0.08)", nticks: isLines || width > 400 ? 7 : 6, tickangle: 0,
    tickformat: chart.unit === "share" ? ".3~%" : "",
  };
  const at = chart.reference;
  const reference = isLines ? { xref: "paper", x0: 0, x1: 1, y0: at, y1: at } : { yref: "paper", y0: 0, y1: 1, x0: at, x1: at };
  return {
    width, height,
    xaxis: isLines ? labels : values,
    yaxis: isLines ? values : labels,
    shapes: at === null ? [] : [{ type: "line", layer: "between", line: { color: SOFT, width: 1 }, opacity: 0.7, ...reference }],
    margin: { l: 10, r: 8, t: 8, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: SOFT },
    barmode: "overlay", showlegend: false, hovermode: "closest", dragmode: false,
    hoverlabel: { bgcolor: "#fff", bordercolor: GREY, font: { color: INK, size: 12 } },
  };
}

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
  Plotly.react(plot, traces(chart, view), layout(chart, view, width, parseInt(plot.style.height)), { displayModeBar: false });
}

// The image stands alone on a slide, so it carries the title, the caption, the legend and any warning.
function imageOf(figure) {
  const [chart, view] = contentsOf(figure);
  const flags = [chart.views.length > 1 && view.name, chart.raw && "raw rates", "simulated" in document.body.dataset && "simulated data"].filter(Boolean);
  const title = wrapped(chart.title + (flags.length ? ` (${flags.join("; ")})` : ""), 75), caption = wrapped(view.caption, 115);
  const top = 36 + 26 * title.length + 19 * caption.length;
  const height = top + Math.max(parseInt(figure.querySelector(".plot").style.height), 420);
  const text = (lines, size, color, above) => ({
    text: joined(lines), font: { size, color }, align: "left", showarrow: false,
    xref: "paper", x: 0.5, yref: "paper", y: 1, yanchor: "top", yshift: above,
  });
  const plain = layout(chart, view, IMAGE_WIDTH, height);
  const full = {
    ...plain,
    font: { ...plain.font, size: 13 },
    margin: { l: 70, r: 40, t: top, b: 60 },
    showlegend: view.series.length > 1,
    annotations: [text(title, 19, INK, top - 12), text(caption, 13, SOFT, top - 18 - 26 * title.length)],
  };
  if (full.showlegend) full.legend = { orientation: "h", yref: "container", y: 0.01, yanchor: "bottom" };
  return Plotly.toImage({ data: traces(chart, view), layout: full }, { format: "png", width: IMAGE_WIDTH, height, scale: 2 });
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

const figures = [...document.querySelectorAll("figure.chart")];
const redraw = () => figures.filter((figure) => figure.dataset.drawn).forEach(draw);
let closedBeforePrinting = [];

function setPrinting(starts) {
  if (starts === printing) return;
  printing = starts;
  if (starts) closedBeforePrinting = document.querySelectorAll("details:not([open])");
  closedBeforePrinting.forEach((details) => (details.open = starts));
  if (starts) figures.forEach(draw);
  else redraw();
}

// A chart is drawn when it comes near the screen.
const nearing = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  { rootMargin: "100px" },
);
for (const figure of figures) {
  nearing.observe(figure);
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
addEventListener("resize", redraw);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", (query) => setPrinting(query.matches));
goToSection();
