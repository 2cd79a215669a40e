"use strict";
// The explorer of examples. examples.py writes its data. Users' text only ever becomes text nodes.

const PAGE = 20;
const EQUAL = 1e-9;
const blocks = new Map();

function block(id) {
  const unpack = async () => {
    // A large file is still being read when its first blocks are needed. A block is whole once something follows it.
    while (document.readyState === "loading" && !document.getElementById(id)?.nextSibling) {
      await new Promise((resolve) => setTimeout(resolve, 10));
    }
    const packed = atob(document.getElementById(id).textContent);
    const bytes = new Uint8Array(packed.length);
    for (let i = 0; i < packed.length; i++) bytes[i] = packed.charCodeAt(i);
    return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).json();
  };
  if (!blocks.has(id)) blocks.set(id, unpack());
  return blocks.get(id);
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children.filter(Boolean));
  return made;
}

function labelled(label, text) {
  return text && element("div", "text", element("span", "soft", label + ": "), text);
}

function folded(label, text, search) {
  const details = text && element("details", "", element("summary", "small", label), element("div", "text", text));
  if (details) details.open = Boolean(search?.test(text));
  return details;
}

function showSample(sample, search) {
  const facts = [sample.tokens && `${sample.tokens.toLocaleString("en")} tokens`, sample.ending].filter(Boolean);
  return element(
    "div",
    "sample",
    folded("Reasoning", sample.reasoning, search),
    sample.content ? element("div", "text", sample.content) : !sample.calls && element("div", "soft", "(no answer)"),
    sample.calls && element("div", "text calls", sample.calls),
    folded("Reasons for the score", sample.reason, search),
    element("div", "soft small", facts.join(", ")),
  );
}

function showSide(name, metric, [, , value, words, samples], verdict, search) {
  const title = element("div", "small", element("b", "", name), " · ", element("span", verdict, `${metric}: ${value}`));
  const shown = samples.map((sample) => showSample(sample, search));
  return element("div", "side", title, words && element("div", "text", words), ...shown);
}

function showImage([name, thumbnail]) {
  if (!thumbnail) return element("div", "soft small", `image: ${name}`);
  return Object.assign(element("img", ""), { src: thumbnail, alt: name, title: name });
}

function showHeader(example) {
  return element(
    "header",
    "",
    element("div", "soft small", example.place),
    ...(example.images ?? []).map(showImage),
    element("div", "text", example.prompt),
    labelled("choices", example.choices),
    labelled("answer", example.answer),
    labelled("rejected", example.rejected),
  );
}

function texts(example, outcomes) {
  const said = outcomes.flatMap(([, , , words, samples]) => [
    words,
    ...samples.flatMap((sample) => [sample.content, sample.reasoning, sample.calls, sample.reason]),
  ]);
  return [example.place, example.prompt, example.choices, example.answer, example.rejected, ...said];
}

async function explore(root) {
  const form = root.querySelector("form");
  const [status, list, more] = ["[role=status]", ".examples", "button"].map((query) => root.querySelector(query));
  const { blocks: prefix, metric } = root.dataset;
  const fields = form.elements;
  status.textContent = "Loading…";
  const examples = await block(`${prefix}-examples`);
  const groups = [...new Set(examples.map((example) => example.group).filter(Boolean))];
  groups.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  fields.group.append(...groups.map((group) => new Option(group, group)));
  let latest = 0;

  async function update() {
    const turn = ++latest;
    const pickers = [fields.left, fields.right];
    const [left, right] = await Promise.all(pickers.map((picker) => block(`${prefix}-${picker.value}`)));
    if (turn !== latest) return;
    const [leftName, rightName] = pickers.map((picker) => picker.selectedOptions[0].text);
    const query = fields.search.value.trim();
    const search = query ? new RegExp(query.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "i") : null;
    const gain = (i) => (left[i][0] === null || right[i][0] === null ? NaN : right[i][0] - left[i][0]);
    const verdict = (i) => (gain(i) > EQUAL ? "better" : gain(i) < -EQUAL ? "worse" : gain(i) <= EQUAL ? "same" : "");
    const isUnfinished = (i) => [left[i], right[i]].some((outcome) => outcome[4].some((sample) => sample.ending));
    const [show, group] = [fields.show.value, fields.group.value];
    const matching = [...examples.keys()].filter(
      (i) =>
        (!group || examples[i].group === group) &&
        (!search || texts(examples[i], [left[i], right[i]]).some((text) => text && search.test(text))),
    );
    const chosen = matching.filter((i) => show === "all" || (show === "unfinished" ? isUnfinished(i) : verdict(i) === show));
    const keys = {
      change: (i) => [-Math.abs(gain(i) || 0), -Math.abs(right[i][1] - left[i][1])],
      worst: (i) => [right[i][0] ?? Infinity, right[i][1]],
      data: () => [0, 0],
    }[fields.order.value];
    const waiting = chosen.map((i) => [...keys(i), i]).sort((a, b) => a[0] - b[0] || a[1] - b[1]);

    const count = (number) => number.toLocaleString("en");
    const [better, worse] = ["better", "worse"].map((word) => count(matching.filter((i) => verdict(i) === word).length));
    status.textContent = `${count(chosen.length)} of ${count(examples.length)} examples. ${rightName} is better on ${better} and worse on ${worse}.`;
    more.onclick = () => {
      for (const [, , i] of waiting.splice(0, PAGE)) {
        const sides = [showSide(leftName, metric, left[i], "", search), showSide(rightName, metric, right[i], verdict(i), search)];
        list.append(element("article", "", showHeader(examples[i]), element("div", "sides", ...sides)));
      }
      more.hidden = !waiting.length;
    };
    list.replaceChildren();
    more.onclick();
  }

  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  await update();
}

document.querySelectorAll(".explorer").forEach(explore);
