"use strict";
const COLOURS = ["#1f5fbf", "#dd7a14", "#1d8a5b", "#b0438f", "#c93c2c", "#14919b", "#7058c9", "#7d6a2b"];
const GREY = "#b9c0ca", SOFT = "#566173";

// Plotly reads tags and entities in any text that it is given.
const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

// A series keeps its colour in every view of its chart, and the user groups keep theirs in every chart.
function colourOf(chart, series) {
  if (series.dashed) return "#8590a0";
  if (series.name === "All users") return "#1b2430";
  const names = new Set(Object.values(chart.views).flat().map((each) => each.name));
  const group = ["Light", "Medium", "Heavy"].indexOf(series.name);
  return COLOURS[group < 0 ? [...names].indexOf(series.name) % COLOURS.length : group];
}

function traces(chart, view) {
  const spell = (value) => (chart.unit === "share" ? `${+(100 * value).toPrecision(3)}%` : value.toPrecision(4));
  const across = chart.kind === "lines";
  const [along, up] = across ? ["x", "y"] : ["y", "x"];
  return view.flatMap((series, place) => {
    const beside = view.length > 2 || !across ? (place - (view.length - 1) / 2) * Math.min(0.06, 0.4 / view.length) * (across ? 1 : 3) : 0;
    return [true, false].map((faint) => {
      const marks = series.marks.filter((mark) => mark.faint || !faint);
      const colour = faint ? GREY : colourOf(chart, series);
      const range = (mark) => (mark.low === null || mark.low === mark.high ? "" : ` (${spell(mark.low)} to ${spell(mark.high)})`);
      return {
        type: chart.kind === "bars" ? "bar" : "scatter",
        ...(chart.kind === "bars" ? { orientation: "h" } : { mode: across && !faint ? "lines+markers" : "markers" }),
        [along]: marks.map((mark) => chart.x.indexOf(mark.x) + beside),
        // A line breaks at a faint point; bridging it would hide where that point lies.
        [up]: marks.map((mark) => (mark.faint === faint ? mark.y : null)),
        [`error_${up}`]: {
          array: marks.map((mark) => (mark.high ?? mark.y) - mark.y),
          arrayminus: marks.map((mark) => mark.y - (mark.low ?? mark.y)),
          color: faint ? "#dde1e7" : colour, thickness: 1.3, width: 0,
        },
        line: { color: colour, width: series.dashed ? 1.5 : 2.2, dash: series.dashed ? "dot" : "solid" },
        marker: chart.kind === "bars" ? { color: colour } : { color: colour, size: series.dashed ? 4 : across ? 6 : 9 },
        hoverinfo: "text",
        hovertext: marks.map((mark) =>
          [`${series.name}, ${mark.x}`, spell(mark.y) + range(mark), mark.detail].filter(Boolean).map(literal).join("<br>")),
      };
    });
  });
}

// The labels of bars and dots get under half of the width, in as many lines as that takes.
const linesOf = (label, width) => label.match(new RegExp(`\\S.{0,${Math.max(Math.round(width / 13), 12)}}(?=\\s|$)|\\S+`, "g")) ?? [""];

function layout(chart, view, width) {
  const across = chart.kind === "lines";
  const marks = view.flatMap((series) => series.marks);
  const solid = marks.filter((mark) => !mark.faint);
  const axis = (title) => ({ title: { text: literal(title), font: { size: 12 }, standoff: 8 }, automargin: true, fixedrange: true, zeroline: false });
  // Long labels break in two, or slant if that is not enough. Of many short ones, some are skipped.
  const room = (width - 70) / chart.x.length;
  const longest = (labels) => Math.max(...labels.flat().map((line) => line.length));
  const halves = (label) => {
    const cuts = [/^(.*[a-z]-)(.+)$/, /^(\S+) (.+)$/];
    return (label.length * 6.5 > room && cuts.map((cut) => label.match(cut)).find(Boolean)?.slice(1)) || [label];
  };
  let lines = chart.x.map((label) => (across ? halves(label) : linesOf(label, width)));
  const slanted = across && longest(lines) > 5 && longest(lines) * 6 > room;
  if (slanted) lines = chart.x.map((label) => [label]);
  const labels = lines.map((each) => each.map(literal).join("<br>")), widest = longest(lines);
  const every = across && !slanted ? Math.ceil((widest * 5.8) / room) : 1;
  const places = chart.x.map((_, place) => place).filter((place) => place % every === 0);
  const along = { ...axis(chart.x_title), showgrid: false, tickvals: places, ticktext: places.map((place) => labels[place]) };
  along.range = across ? [-0.5, chart.x.length - 0.5] : [chart.x.length - 0.5, -0.5];
  along.tickangle = slanted ? -40 : 0;
  const up = { ...axis(chart.y_title), gridcolor: "rgba(27, 36, 48, 0.08)", nticks: across || width > 400 ? 7 : 5, tickangle: 0, tickformat: chart.unit === "share" ? ".2~%" : "" };
  if (across && chart.from_zero) {
    const tops = (solid.length > 1 ? solid.map((mark) => mark.high ?? mark.y) : marks.map((mark) => mark.y));
    const top = 1.08 * Math.max(...tops, chart.reference ?? 0) || 1;
    up.range = [-top / 50, top];
  }
  const rule = across ? { xref: "paper", x0: 0, x1: 1, y0: chart.reference, y1: chart.reference } : { yref: "paper", y0: 0, y1: 1, x0: chart.reference, x1: chart.reference };
  return {
    xaxis: across ? along : up,
    yaxis: across ? up : { ...along, ticklabelstandoff: 6 },
    shapes: chart.reference === null ? [] : [{ type: "line", layer: "between", line: { color: SOFT, width: 1 }, opacity: 0.7, ...rule }],
    margin: { l: 10, r: 8, t: 8, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: SOFT },
    barmode: "overlay", showlegend: false, hovermode: "closest", dragmode: false,
    hoverlabel: { bgcolor: "#fff", bordercolor: GREY, font: { color: "#1b2430", size: 12 } },
  };
}

function draw(figure) {
  if (figure.dataset.drawn) return;
  figure.dataset.drawn = "true";
  const chart = JSON.parse(figure.querySelector("script").textContent);
  const plot = figure.querySelector(".plot"), controls = figure.querySelector(".controls");
  const chooser = document.createElement("select");
  chooser.setAttribute("aria-label", "Which users");
  chooser.append(...Object.keys(chart.views).map((name) => new Option(name, name)));
  if (chart.kind !== "lines") {
    const lines = Math.max(...chart.x.map((label) => linesOf(label, plot.clientWidth).length));
    plot.style.height = `${Math.max(250, 60 + (8 + 14 * lines) * chart.x.length)}px`;
  }

  function show() {
    const view = chart.views[chooser.value];
    const keys = view.map((series, place) => {
      const key = document.createElement("button");
      key.textContent = series.name;
      key.style.setProperty("--colour", colourOf(chart, series));
      key.setAttribute("aria-pressed", "true");
      key.onclick = () => {
        const visible = key.getAttribute("aria-pressed") === "false";
        key.setAttribute("aria-pressed", visible);
        Plotly.restyle(plot, { visible }, [2 * place, 2 * place + 1]);
      };
      return key;
    });
    controls.querySelectorAll("button").forEach((key) => key.remove());
    if (view.length > 1 || chooser.length > 1) controls.append(...keys);
    Plotly.react(plot, traces(chart, view), layout(chart, view, plot.clientWidth), { displayModeBar: false, responsive: true });
  }
  if (chooser.length > 1) controls.append(chooser);
  chooser.onchange = show;
  show();
}

const figures = document.querySelectorAll("figure.chart");
const nearing = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && draw(entry.target)),
  { rootMargin: "400px" },
);
figures.forEach((figure) => nearing.observe(figure));
addEventListener("beforeprint", () => figures.forEach(draw));
// Buttons, since a link inside a notebook's frame would load the notebook itself.
document.querySelectorAll("nav button").forEach((button) => {
  button.onclick = () => document.getElementById(button.dataset.section).scrollIntoView();
});
