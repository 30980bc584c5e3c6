// A chart over time. It is laid out in percentages, so it fits any width without being redrawn.

import { html, patch, svg } from "./dom.js";
import * as format from "./format.js";

const TICK_SECONDS = [60, 300, 900, 3600, 21600, 172800];
const cursors = new Map(); // by a chart's title, the index of the point that is being read

const percent = (share) => `${100 * share}%`;

/** Round values from 0 up to `top`. */
function levels(top, binary) {
  const least = top / 5;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = binary
    ? 2 ** Math.ceil(Math.log2(least))
    : [1, 2, 5, 10].map((factor) => factor * power).find((each) => each >= least);
  return Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
}

function times(since, span) {
  const step = TICK_SECONDS.find((each) => span / each <= 5) ?? span;
  const zone = new Date().getTimezoneOffset() * 60;
  const ticks = [];
  for (let at = Math.ceil((since - zone) / step) * step + zone; at < since + span; at += step) {
    const x = (at - since) / span;
    const label = step > 86400 ? format.day(at) : format.clock(at);
    if (x > 0.03 && x < 0.97) ticks.push(svg("text.time", { x: percent(x), y: "100%", dy: 18 }, label));
  }
  return ticks;
}

function shape({ tone, values }, bars, top) {
  const y = (value) => (1 - value / top).toFixed(4);
  if (bars) {
    const outline = values.map((value, x) => (value ? `M${x + 0.12},1V${y(value)}h.76V1z` : ""));
    return svg("path.bars", { "data-tone": tone, d: outline.join("") });
  }
  const line = `M0,${y(values[0])}${values.map((value, x) => `L${x + 0.5},${y(value)}`).join("")}H${values.length}`;
  return svg("g", { "data-tone": tone }, svg("path.area", { d: `${line}V1H0z` }), svg("path.line", { d: line }));
}

/**
 * `series` are `{label, tone, values}`, a value for each `step` seconds from `since`. `limit` is
 * `{label, value}`. The legend reads the latest point, or the one under the pointer or arrow keys.
 */
export function chart(spec) {
  const { title, since, step, series, limit, unit, bars, binary } = spec;
  const count = series[0].values.length;
  const cursor = cursors.get(title);
  const top = 1.1 * Math.max(bars ? 4 : 1, limit?.value ?? 0, ...series.flatMap((each) => each.values));
  const grid = levels(top, binary);

  const point = (event, index) => {
    cursors.set(title, index === undefined ? index : Math.max(0, Math.min(count - 1, index)));
    patch(event.currentTarget, chart(spec));
  };
  const attributes = {
    tabindex: 0,
    role: "group",
    "aria-label": `${title}. The arrow keys read earlier and later values.`,
    onpointerleave: (event) => point(event),
    onblur: (event) => point(event),
    onpointermove(event) {
      const plot = event.currentTarget.querySelector(".plot").getBoundingClientRect();
      point(event, Math.floor((count * (event.clientX - plot.left)) / plot.width));
    },
    onkeydown(event) {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (move) point(event, (cursor ?? count) + move);
    },
  };

  const atRest = (values) => (bars ? values.reduce((sum, value) => sum + value) : values.at(-1));
  const key = (label, tone, value) => html("span.key", { "data-tone": tone }, label, " ", html("b", unit(value)));
  const rule = (selector, value) =>
    svg(selector, { x2: "100%", y1: percent(1 - value / top), y2: percent(1 - value / top) });
  const x = percent((cursor + 0.5) / count);
  return html(
    "figure.chart",
    attributes,
    html(
      "figcaption",
      series.map(({ label, tone, values }) => key(label, tone, values[cursor] ?? atRest(values))),
      limit && key(limit.label, "limit", limit.value),
    ),
    svg(
      "svg.plot",
      { "aria-hidden": true },
      grid.map((value) => [
        rule("line.grid", value),
        svg("text.level", { x: -8, y: percent(1 - value / top), dy: 4 }, value ? unit(value) : "0"),
      ]),
      svg("svg", { viewBox: `0 0 ${count} 1`, preserveAspectRatio: "none" }, series.map((each) => shape(each, bars, top))),
      limit && rule("line.limit", limit.value),
      times(since, count * step),
      cursor !== undefined && [
        svg("line.cursor", { x1: x, x2: x, y2: "100%" }),
        svg("text.reading", { x: "100%", y: -6 }, format.moment(since + cursor * step)),
      ],
    ),
  );
}
