// Curves, drawn by uPlot. All charts share a cursor and a zoom.

const CHART_HEIGHT = 170;
const FEW_POINTS = 30;
const LARGEST = 1e30; // uPlot has no ticks for more

const plots = new Map(); // by the element that holds each: its `lines`, its `options` and the `plot` that shows them

const resizer = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const width = Math.floor(contentRect.width);
    const chart = plots.get(target);
    if (!target.isConnected) {
      chart?.plot?.destroy();
      plots.delete(target);
      resizer.unobserve(target);
    } else if (width && chart.plot) {
      chart.plot.setSize({ width, height: CHART_HEIGHT });
    } else if (width) {
      drawChart(target);
    }
  }
});

/** Each line has a `label`, a `curve` and the index of its `color`. The chart is drawn once it has a width. */
function chartCard(title, subtitle, lines, options) {
  const holder = el(".plot");
  plots.set(holder, { lines, options });
  resizer.observe(holder);
  const notes = lines.filter(({ curve }) => curve.notFinite).map(({ label, curve }) => {
    const { count, step } = curve.notFinite;
    return el("p.fault", `${label}: not finite at ${count > 1 ? `${number(count)} steps, up to ` : ""}step ${step}`);
  });
  return el("figure.card", el("figcaption", el("b", title), el("small", subtitle)), holder, notes);
}

/** A canvas keeps its pixels, so a new theme or smoothing needs this. */
function redrawCharts() {
  for (const [holder, { plot }] of plots) if (plot) drawChart(holder);
}

/** An exponential moving average, corrected so that it does not start from zero. */
function smoothed(values, keep) {
  let sum = 0;
  let weight = 0;
  return values.map((value) => {
    [sum, weight] = [keep * sum + value, keep * weight + 1];
    return sum / weight;
  });
}

function drawChart(holder) {
  const chart = plots.get(holder);
  const { format = number, isShare, isSparse, lastStep, marks } = chart.options;
  const style = getComputedStyle(holder);
  const css = (name) => style.getPropertyValue(name).trim();
  const keep = isSparse ? 0 : Number(choices.get("smoothing") ?? 0);
  const bounded = (values) => values.map((value) => Math.max(-LARGEST, Math.min(LARGEST, value ?? LARGEST)));

  const ownLastStep = Math.max(0, ...chart.lines.map(({ curve }) => curve.steps.at(-1) ?? 0));
  const series = [{ label: "step", value: (_, step) => step ?? ownLastStep }];
  const bands = [];
  const tables = chart.lines.map(({ label, curve, color }) => {
    const stroke = css(`--series-${color % NUM_COLORS}`);
    const points = { show: curve.steps.length <= FEW_POINTS, size: 5, fill: stroke };
    const value = (_, shown, __, index) => format(index == null ? curve.last : shown);
    const dash = color < NUM_COLORS ? undefined : [6, 4];
    series.push({ label, stroke, dash, width: 1.75, spanGaps: true, points, value });
    const columns = [curve.steps, smoothed(bounded(curve.values), keep)];
    // Where a point stands for several steps, a band runs from their lowest value to their highest.
    if (curve.lows && chart.lines.length <= 3) {
      const edge = { class: "edge", stroke: "transparent", spanGaps: true, points: { show: false } };
      bands.push({ series: [series.length, series.length + 1], fill: `${stroke}26` });
      series.push({ ...edge }, { ...edge });
      columns.push(bounded(curve.highs), bounded(curve.lows));
    }
    return columns;
  });

  const grid = { stroke: css("--line"), width: 1 };
  const axis = { stroke: css("--faint"), font: `11px ${style.fontFamily}`, grid, ticks: { show: false } };
  const wholeSteps = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);
  const markSteps = ({ ctx, bbox, valToPos }) => {
    ctx.save();
    ctx.fillStyle = css("--warn");
    for (const x of marks.map((step) => valToPos(step, "x", true))) {
      if (x < bbox.left || x > bbox.left + bbox.width + 1) continue;
      ctx.fill(new Path2D(`M${x} ${bbox.top} l${-5 * uPlot.pxRatio} ${-7 * uPlot.pxRatio} h${10 * uPlot.pxRatio}z`));
    }
    ctx.restore();
  };
  // Unless it is zoomed, every chart spans the whole run.
  const span = ({ data: [steps] }, low, high) =>
    low == null || steps.length < 2 || (low === steps[0] && high === steps.at(-1)) ? [0, lastStep || 1] : [low, high];
  const height = (_, low, high) => (isShare || (!low && !high) ? [0, 1] : uPlot.rangeNum(low, high, 0.1, true));

  chart.plot?.destroy();
  chart.plot = new uPlot(
    {
      width: holder.clientWidth,
      height: CHART_HEIGHT,
      padding: [10, 22, 0, 0],
      series,
      bands,
      scales: { x: { time: false, range: span }, y: { range: height } },
      axes: [
        { ...axis, size: 26, gap: 4, space: 55, incrs: wholeSteps, grid: { show: false } },
        { ...axis, size: 52, gap: 6, space: 28, values: (_, ticks) => ticks.map((tick) => format(tick, 5)) },
      ],
      cursor: {
        y: false,
        sync: { key: "steps" },
        // Lines have their points at different steps, so each shows its nearest.
        hover: { skip: [undefined] },
      },
      legend: { markers: { width: 0, fill: (plot, index) => plot.series[index].stroke(plot, index) } },
      hooks: { draw: [markSteps] },
    },
    uPlot.join(tables),
    holder,
  );
}
