// The curves of a training run.

function trainingView(run) {
  if (!run.steps.length) return [empty("No steps yet."), settingsCard(run.config)];
  const cards = h("div.cards");
  const draw = (weight) =>
    setChildren(
      cards,
      run.charts.map((chart) => curveCard(run, chart, weight)),
    );
  const weight = Math.min(0.99, Math.max(0, +(state().smoothing ?? (run.steps.length > 50 ? 0.8 : 0)) || 0));
  const oninput = ({ target }) => draw(+target.value);
  const onchange = ({ target }) => history.replaceState(null, "", link({ smoothing: target.value }));
  const slider = h("input", {
    type: "range",
    min: 0,
    max: 0.99,
    step: 0.01,
    value: weight,
    oninput,
    onchange,
  });
  const stage = run.stages.at(-1)?.[1];
  const latest = run.charts
    .filter(({ title }) => ["reward", "resolve_rate", "loss"].includes(title))
    .flatMap(({ title, series }) =>
      series.map(({ name, held_out, points }) => {
        const [position, value] = points.at(-1);
        const label = [words(title), name, held_out && "held out"].filter(Boolean).join(", ");
        return tile(
          label,
          value == null ? "not finite" : formatOf(title)(value),
          `at step ${whole(run.steps[position])}`,
        );
      }),
    );
  return [
    h("div.tiles", tile("steps", whole(run.steps.at(-1)), stage && `last stage: ${stage}`), latest),
    h("div.controls", h("label", "Smoothing", slider)),
    draw(weight),
    settingsCard(run.config),
  ];
}

const formatOf = (title) => (title === "resolve_rate" ? percent : short);

function curveCard({ steps, stages }, { title, series }, weight) {
  const names = [...new Set(series.map((each) => each.name))];
  const lines = series.map(({ name, held_out, points }) => {
    const raw = points.map(([position, value]) => [steps[position], value]);
    const smooth = weight > 0 && !held_out;
    return {
      name:
        [name, held_out && "held out"].filter(Boolean).join(", ") || (series.length > 1 ? "training" : ""),
      colour: names.length === 1 ? +held_out : names.indexOf(name),
      dashed: held_out,
      points: smooth ? smoothed(raw, weight) : raw,
      raw: smooth ? raw : null,
    };
  });
  const lost = series.flatMap((each) => each.points).filter(([, value]) => value == null).length;
  const marks = stages.map(([position, name]) => [steps[position], name]);
  const options = { domain: [steps[0], steps.at(-1)], marks, format: formatOf(title), xName: "step" };
  return card(
    words(title),
    lost > 0 && `${plural(lost, "value")} not finite`,
    lineChart(title, lines, options),
  );
}

/** An exponential moving average, without its bias towards 0 at the start. */
function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map(([x, y]) => {
    if (y == null) return [x, null];
    [sum, total] = [sum * weight + y, total * weight + 1];
    return [x, sum / total];
  });
}
