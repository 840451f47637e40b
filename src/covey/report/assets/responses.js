// What the model wrote or drew.

const TRANSCRIPTIONS = ["transcription", "genrm_response", "response"]; // the outputs of the rewards that read pictures

function passage(label, text) {
  return text != null && el(".passage", el("span.label", label), el("pre", text));
}

function problem(group) {
  const prompt = passage("prompt", group.prompt);
  // The question comes last, after a system message that is the same in every prompt.
  requestAnimationFrame(() => (prompt.lastChild.scrollTop = prompt.lastChild.scrollHeight));
  return el(".problem", prompt, passage("expected", group.expected));
}

function responseCard(response) {
  const { score, advantage, outputs, text, picture, note } = response;
  const isLong = ([name, value]) => TRANSCRIPTIONS.includes(name.split("/").at(-1)) || String(value).length > 30;
  const sign = advantage > 0 ? ".up" : advantage < 0 ? ".down" : "";
  const head = el(
    ".marks",
    el("span", "score ", el("b.score", number(score))),
    advantage != null && el(`span${sign}`, "advantage ", el("b.advantage", advantage > 0 && "+", number(advantage))),
  );
  const short = outputs.filter((output) => !isLong(output));
  return el(
    `.response${sign}`,
    head,
    picture && Object.assign(el("img"), { src: picture, alt: "The model's picture" }),
    text != null && (text ? el("pre.output", text) : el("small", "The response is empty.")),
    note && el("small", note),
    outputs.filter(isLong).map(([name, value]) => el(".reading", el("span.label", name), el("pre", String(value ?? "")))),
    short.length > 0 && el("small", short.map(([name, v]) => `${name} ${typeof v === "string" ? v : number(v)}`).join(" · ")),
  );
}

function groupCard(group) {
  const responses = group.responses.toSorted((a, b) => b.score - a.score);
  const isWordy = responses.some(({ text }) => text?.length > 300);
  return el(
    ".card.group",
    problem(group),
    el(isWordy ? ".responses.wordy" : ".responses", responses.map(responseCard)),
    group.size > responses.length && el("small", `These are the first ${responses.length} of its responses.`),
  );
}

function groupsOf({ training }) {
  if (!training.length) return el("p.faint", "There are no dumps of its responses. See run.dump_samples.");
  return tabs(training, ({ step }) => `step ${step}`, ({ groups }) => el(".stack", groups.map(groupCard)), training.length - 1);
}

/** A row for each problem, and a column for each step. */
function validationOf({ validation }) {
  if (!validation.length) return el("p.faint", "There are no dumps of its validation. See data.val_files.");
  const problems = new Map(validation.flatMap(({ groups }) => groups.map((group) => [group.id, group])));
  const rows = [...problems.values()].map((shown) => {
    const cells = validation.map(({ step, groups }) => {
      const group = groups.find(({ id, prompt }) => id === shown.id && prompt === shown.prompt);
      return el("div", el("span.label", `step ${step}`), group ? responseCard(group.responses[0]) : el("p.faint", "–"));
    });
    return el(".card.group", problem(shown), el(".scroller", el(".across", cells)));
  });
  return el(".stack", rows);
}
