// Draws a chart as SVG, from the JSON that chart_data.py embeds. Text goes in as text nodes, never as markup.
"use strict";
const COLOURS = ["#1f5fbf", "#dd7a14", "#1d8a5b", "#b0438f", "#c93c2c", "#14919b", "#7058c9", "#7d6a2b"];
const GRID = "#ebedf0", GREY = "#b9c0ca", SOFT = "#566173", INK = "#1b2430";
const FONT = getComputedStyle(document.body).fontFamily;
const TICK_SIZE = 11, TITLE_SIZE = 12, LINE_SPACING = 1.25, GAP = 6;
const SLANT_DEGREES = 40;

function element(tag, attributes, children = []) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const ruler = document.createElement("canvas").getContext("2d");

function widthOf(lines, size = TICK_SIZE) {
  ruler.font = `${size}px ${FONT}`;
  return Math.max(0, ...lines.map((line) => ruler.measureText(line).width));
}

const heightOf = (lines, size = TICK_SIZE) => lines.length * size * LINE_SPACING;

// Breaks text into lines of at most `room` pixels. A word that is longer than that breaks anywhere.
function wrapped(text, room, size = TICK_SIZE) {
  const fits = (line) => widthOf([line.trimEnd()], size) <= room;
  const lines = [];
  for (const piece of (text.match(/\S+\s*/g) ?? []).flatMap((word) => (fits(word) ? [word] : [...word]))) {
    if (lines.length && fits(lines.at(-1) + piece)) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  return lines;
}

// Lines of text, centred vertically on `y`.
function textAt(x, y, lines, { size = TICK_SIZE, anchor = "middle", colour = SOFT, angle = 0 } = {}) {
  const baseline = (place) => size * (0.35 + LINE_SPACING * (place - (lines.length - 1) / 2));
  // XML forbids most control characters, and the saved image passes through XML.
  const spans = lines.map((line, place) => element("tspan", { x: 0, y: baseline(place) }, [line.replace(/[\p{Cc}\ufffe\uffff]/gu, " ")]));
  return element("text", { transform: `translate(${x} ${y}) rotate(${angle})`, "font-size": size, "text-anchor": anchor, fill: colour }, spans);
}

const segment = ([x1, y1], [x2, y2], stroke, thickness = 1) => element("line", { x1, y1, x2, y2, stroke, "stroke-width": thickness });

// A series keeps its colour in every view of its chart, and the user groups keep theirs in every chart.
function colourOf(chart, series) {
  if (series.dashed) return "#8590a0";
  if (series.name === "All users") return INK;
  const names = new Set(chart.views.flatMap((view) => view.series).map((each) => each.name));
  const group = ["Light", "Medium", "Heavy"].indexOf(series.name);
  return COLOURS[group < 0 ? [...names].indexOf(series.name) % COLOURS.length : group];
}

function formatted(chart, value, digits) {
  const text = chart.unit === "share" ? `${+(100 * value).toPrecision(digits)}%` : `${+value.toPrecision(digits + 1)}`;
  return text.replace(/^-/, "\u2212");
}

// Ticks at round values: at most about `count`, and at least half as many.
function valueTicks(chart, [low, high], count) {
  const least = (high - low) / count, power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 2.5, 5, 10].find((multiple) => multiple * power >= least) * power;
  const first = Math.ceil(low / step);
  const values = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, place) => (first + place) * step);
  return values.map((value) => ({ value, lines: [formatted(chart, value, 8)] }));
}

// Labels under a line chart break in two, or slant if that is not enough. Of many short ones, some are skipped.
function labelTicks(labels, room) {
  const cuts = [/^(.*[a-z]-)(.+)$/, /^(\S+) (.+)$/];
  const fits = (lines) => widthOf(lines) + 3 <= room;
  const halves = labels.map((label) => (!fits([label]) && cuts.map((cut) => label.match(cut)).find(Boolean)?.slice(1)) || [label]);
  const slanted = !halves.every(fits) && halves.flat().some((line) => line.length > 5);
  const every = Math.ceil((slanted ? 1.6 * TICK_SIZE : widthOf(halves.flat()) + 3) / room);
  const ticks = labels.map((label, place) => ({ place, lines: slanted ? [label] : halves[place] }));
  return [ticks.filter(({ place }) => place % every === 0), slanted];
}

const scale = ([low, high], start, end) => (value) => start + ((value - low) / (high - low)) * (end - start);

// The axes of a line chart. `at` maps a label's index and a value to a pixel, as it does for `axesOfRows`.
function axesOfLines(chart, view, width, height) {
  const ticks = valueTicks(chart, view.range, 7), yTitle = wrapped(chart.y_title, height - 70, TITLE_SIZE);
  const left = heightOf(yTitle, TITLE_SIZE) + widthOf(ticks.flatMap((tick) => tick.lines)) + 2 * GAP, right = width - GAP;
  const xTitle = wrapped(chart.x_title, right - left, TITLE_SIZE);
  const [labels, slanted] = labelTicks(chart.x, (right - left) / chart.x.length);
  const depth = slanted
    ? widthOf(chart.x) * Math.sin((SLANT_DEGREES * Math.PI) / 180) + TICK_SIZE
    : Math.max(...labels.map((label) => heightOf(label.lines)));
  const bottom = height - heightOf(xTitle, TITLE_SIZE) - depth - 2 * GAP;
  const x = scale([-0.5, chart.x.length - 0.5], left, right), y = scale(view.range, bottom, TICK_SIZE);
  const texts = [
    ...ticks.map(({ value, lines }) => textAt(left - GAP, y(value), lines, { anchor: "end" })),
    ...labels.map(({ place, lines }) => slanted
      ? textAt(x(place) + 3, bottom + GAP + 3, lines, { anchor: "end", angle: -SLANT_DEGREES })
      : textAt(x(place), bottom + GAP + heightOf(lines) / 2, lines)),
    textAt(heightOf(yTitle, TITLE_SIZE) / 2, Math.max(bottom, widthOf(yTitle, TITLE_SIZE)) / 2, yTitle, { size: TITLE_SIZE, angle: -90 }),
    textAt((left + right) / 2, height - heightOf(xTitle, TITLE_SIZE) / 2, xTitle, { size: TITLE_SIZE }),
  ];
  return { ticks, texts, at: (place, value) => [x(place), y(value)] };
}

// The axes of bars and dots, which have a row for each label. The labels get under half of the width.
function axesOfRows(chart, view, width, height) {
  const labels = chart.x.map((label) => wrapped(label, 0.45 * width));
  const left = widthOf(labels.flat()) + 2 * GAP, right = width - 3 * GAP;
  const ticks = valueTicks(chart, view.range, Math.min(8, Math.max(4, (right - left) / 44))), title = wrapped(chart.y_title, right - left, TITLE_SIZE);
  const bottom = height - heightOf(title, TITLE_SIZE) - TICK_SIZE - 2 * GAP;
  const x = scale(view.range, left, right), y = scale([-0.5, chart.x.length - 0.5], GAP, bottom);
  const texts = [
    ...labels.map((lines, place) => textAt(left - 2 * GAP, y(place), lines, { anchor: "end" })),
    ...ticks.map(({ value, lines }) => textAt(x(value), bottom + GAP + TICK_SIZE / 2, lines)),
    textAt((left + right) / 2, height - heightOf(title, TITLE_SIZE) / 2, title, { size: TITLE_SIZE }),
  ];
  return { ticks, texts, at: (place, value) => [x(value), y(place)] };
}

function description(chart, series, mark) {
  const value = (number) => formatted(chart, number, 3);
  const interval = mark.low === null || mark.low === mark.high ? "" : ` (${value(mark.low)} to ${value(mark.high)})`;
  return [`${series.name}, ${mark.x}`, value(mark.y) + interval, mark.detail].filter(Boolean).join("\n");
}

// The line through a series' marks. It breaks where a point is missing or grey.
function lineOf(chart, series, at) {
  const solid = chart.x.map((label) => series.marks.find((mark) => mark.x === label && !mark.faint));
  const steps = solid.map((mark, place) => (mark ? `${solid[place - 1] ? "L" : "M"}${at(place, mark.y)}` : ""));
  const style = series.dashed ? { "stroke-width": 1.5, "stroke-dasharray": 3 } : { "stroke-width": 2.2 };
  return element("path", { d: steps.join(""), fill: "none", stroke: colourOf(chart, series), ...style });
}

// A series' points or bars, with their intervals. `data-tip` holds what the page shows near the pointer.
function marksOf(chart, series, at) {
  const radius = series.dashed ? 2 : chart.kind === "lines" ? 3 : 4.5;
  return series.marks.flatMap((mark) => {
    const place = chart.x.indexOf(mark.x), [cx, cy] = at(place, mark.y);
    const colour = mark.faint ? GREY : colourOf(chart, series);
    const corners = [at(place - 0.35, 0), at(place - 0.35, mark.y), at(place + 0.35, mark.y), at(place + 0.35, 0)];
    const [tag, geometry] = chart.kind === "bars" ? ["polygon", { points: corners.join(" ") }] : ["circle", { cx, cy, r: radius }];
    const shape = element(tag, { ...geometry, fill: colour, "data-tip": description(chart, series, mark) });
    if (mark.faint || mark.low === null || mark.high === null) return [shape];
    return [segment(at(place, mark.low), at(place, mark.high), colour, 1.3), shape];
  });
}

const svgOf = (width, height, children) => element("svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT }, children);

// One view of a chart, without its title, caption or legend.
function plotOf(chart, view, width, height) {
  const isLines = chart.kind === "lines", count = view.series.length;
  const { ticks, texts, at } = (isLines ? axesOfLines : axesOfRows)(chart, view, width, height);
  const across = (value, colour) => segment(at(-0.5, value), at(chart.x.length - 0.5, value), colour);
  // Series are shifted apart, so that their intervals do not hide each other.
  const spacing = isLines ? (count > 2 ? Math.min(0.06, 0.4 / count) : 0) : Math.min(0.2, 0.8 / count);
  const drawn = view.series.flatMap((series, index) => {
    const shifted = (place, value) => at(place + (index - (count - 1) / 2) * spacing, value);
    return [...(isLines ? [lineOf(chart, series, shifted)] : []), ...marksOf(chart, series, shifted)];
  });
  const reference = chart.reference === null ? [] : [across(chart.reference, "#8590a0")];
  return svgOf(width, height, [...ticks.map((tick) => across(tick.value, GRID)), ...reference, ...texts, ...drawn]);
}

// A view that stands alone on a slide: it has its title, caption and legend, on white.
function slideOf(chart, view, title, plotHeight) {
  const width = 720, margin = 20, room = width - 2 * margin, parts = [];
  let top = margin;
  for (const [text, size, colour] of [[title, 17, INK], [view.caption, TITLE_SIZE, SOFT]]) {
    const lines = wrapped(text, room, size);
    parts.push(textAt(margin, top + heightOf(lines, size) / 2, lines, { size, colour, anchor: "start" }));
    top += heightOf(lines, size) + GAP;
  }
  let left = margin;
  for (const series of view.series.length > 1 ? view.series : []) {
    const keyWidth = widthOf([series.name], TITLE_SIZE) + 26;
    if (left > margin && left + keyWidth > margin + room) [left, top] = [margin, top + 18];
    parts.push(element("circle", { cx: left + 4, cy: top + 9, r: 4, fill: colourOf(chart, series) }));
    parts.push(textAt(left + 12, top + 9, [series.name], { size: TITLE_SIZE, colour: INK, anchor: "start" }));
    left += keyWidth;
  }
  top += left > margin ? 24 : GAP;
  const plot = element("g", { transform: `translate(${margin} ${top})` }, [...plotOf(chart, view, room, plotHeight).children]);
  const height = Math.ceil(top + plotHeight + margin);
  return svgOf(width, height, [element("rect", { width, height, fill: "#fff" }), ...parts, plot]);
}
