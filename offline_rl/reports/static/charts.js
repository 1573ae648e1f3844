// Draws each [data-chart] element from the Chart.js configuration in that attribute, and keeps up with the page.
// JSON holds no functions, so a configuration words its tooltips in `data.titles` and a dataset's `tips` or `suffix`.
(() => {
  const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 5 });

  Object.assign(Chart.defaults, { animation: false, maintainAspectRatio: false, locale: "en", color: "#59636e" });
  Chart.defaults.font.family = "system-ui, sans-serif";
  Chart.defaults.plugins.legend.display = false;
  Chart.defaults.scale.grid.color = "#eef0f3";
  Object.assign(Chart.defaults.plugins.tooltip, {
    backgroundColor: "#1c2128f0",
    boxPadding: 4,
    filter: (item) => item.dataset.label !== undefined,
  });
  Object.assign(Chart.defaults.plugins.tooltip.callbacks, {
    title: ([item]) =>
      item && (item.chart.data.titles?.[item.dataIndex] ?? `${item.chart.options.scales.x.title.text} ${item.label}`),
    label: ({ dataset, dataIndex, parsed }) =>
      dataset.tips?.[dataIndex] ?? `${dataset.label}: ${digits.format(parsed.y)}${dataset.suffix ?? ""}`,
    labelColor: ({ dataset, dataIndex }) => {
      const colour = Array.isArray(dataset.borderColor) ? dataset.borderColor[dataIndex] : dataset.borderColor;
      return { borderColor: colour, backgroundColor: colour };
    },
  });

  // A dashed line across the chart, where the log is.
  Chart.register({
    id: "baseline",
    beforeDatasetsDraw({ ctx, chartArea, scales }, _, { axis, value }) {
      if (!axis) return;
      const at = scales[axis].getPixelForValue(value);
      ctx.save();
      ctx.strokeStyle = "#59636e";
      ctx.setLineDash([4, 4]);
      ctx.beginPath();
      ctx.moveTo(...(axis === "x" ? [at, chartArea.top] : [chartArea.left, at]));
      ctx.lineTo(...(axis === "x" ? [at, chartArea.bottom] : [chartArea.right, at]));
      ctx.stroke();
      ctx.restore();
    },
  });

  const drawn = new Map();

  function draw(element) {
    const json = element.dataset.chart;
    const earlier = drawn.get(element);
    if (earlier?.json === json) return;
    const config = JSON.parse(json);
    let chart = earlier?.chart;
    if (chart?.config.type === config.type) {
      chart.data = config.data;
      chart.options = config.options;
      chart.update("none");
    } else {
      chart?.destroy();
      element.replaceChildren(document.createElement("canvas"));
      chart = new Chart(element.firstChild, config);
    }
    drawn.set(element, { json, chart });
  }

  function drawAll() {
    for (const [element, { chart }] of drawn) {
      if (element.isConnected && element.matches("[data-chart]") && element.contains(chart.canvas)) continue;
      chart.destroy();
      drawn.delete(element);
    }
    document.querySelectorAll("[data-chart]").forEach(draw);
  }

  new MutationObserver(drawAll).observe(document, { subtree: true, childList: true, attributeFilter: ["data-chart"] });
  drawAll();
})();
