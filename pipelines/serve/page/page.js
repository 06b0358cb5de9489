// Whatever comes from the model or the user reaches the page through textContent only.
const $ = (id) => document.getElementById(id);
let key = "";

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    throw new Error(key ? "That key was not accepted." : "");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function reporting(action) {
  $("error").textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    reporting(action);
  });
  $(id).querySelector("textarea")?.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $(id).requestSubmit();
  });
}

async function connect() {
  $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  $("key-form").hidden = true;
  document.querySelector("section:not([hidden]) textarea").focus();
}

// Chat

let history = [];
let answering = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const blocks = (pending + part.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the answer did.");
}

function setAnswering(controller) {
  answering = controller;
  $("send").disabled = $("clear").disabled = !!controller;
  $("stop").hidden = !controller;
  $("turns").ariaBusy = !!controller;
}

async function chat() {
  if (answering) return;
  const question = { role: "user", content: $("message").value };
  setAnswering(new AbortController());
  try {
    const body = { messages: [...history, question], stream: true, temperature: 0.3 };
    const response = await call("v1/chat/completions", body, answering.signal);
    const answer = { role: "assistant", content: "" };
    const shown = element("p", "", "assistant");
    history.push(question, answer);
    $("turns").append(element("p", question.content, "user"), shown);
    $("message").value = "";
    for await (const event of events(response)) {
      shown.textContent = answer.content += event.choices[0].delta.content;
      $("chat-form").scrollIntoView({ block: "nearest" });
    }
  } finally {
    setAnswering(null);
    if ($("key-form").hidden) $("message").focus();
  }
}

// Probabilities

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(logprob < -6 ? 4 : 1)}%`;
const shade = (logprob) => `p${[0.5, 0.1, 0.01, 0].findIndex((floor) => Math.exp(logprob) >= floor)}`;

function showAlternatives(span, scores, i) {
  for (const other of $("tokens").querySelectorAll(".chosen")) Object.assign(other, { tabIndex: -1 }).classList.remove("chosen");
  Object.assign(span, { tabIndex: 0 }).classList.add("chosen");
  const logprob = scores.token_logprobs[i];
  const verdict = logprob === null ? "is first, so nothing predicts it" : `had a probability of ${percent(logprob)}`;
  $("alternatives").caption.textContent = `${JSON.stringify(scores.tokens[i])} ${verdict}`;
  const rows = Object.entries(scores.top_logprobs[i] ?? {}).sort((a, b) => b[1] - a[1]).map(([token, value]) => {
    const row = element("tr", "", token === scores.tokens[i] ? "actual" : "");
    const bar = element("td", "");
    bar.append(Object.assign(document.createElement("meter"), { value: Math.exp(value), ariaHidden: true }));
    row.append(element("td", JSON.stringify(token)), bar, element("td", percent(value)));
    return row;
  });
  $("alternatives").tBodies[0].replaceChildren(...rows);
}

async function score() {
  const body = { prompt: $("text").value, max_tokens: 0, echo: true, logprobs: 5 };
  const { text, logprobs: scores } = (await (await call("v1/completions", body)).json()).choices[0];
  const characters = [...text]; // Offsets count code points.
  const spans = scores.tokens.map((_, i) => {
    const logprob = scores.token_logprobs[i];
    const own = characters.slice(scores.text_offset[i], scores.text_offset[i + 1]).join("");
    // A token that is only the start of a character has no text of its own.
    const span = element("span", own.replaceAll("\n", "↵\n") || "·", logprob === null ? "" : shade(logprob));
    Object.assign(span, { tabIndex: -1, role: "button" });
    span.addEventListener("focus", () => showAlternatives(span, scores, i));
    return span;
  });
  const known = scores.token_logprobs.filter((value) => value !== null);
  const perplexity = Math.exp(-known.reduce((a, b) => a + b, 0) / known.length);
  $("summary").textContent = known.length ? `${known.length} tokens scored, perplexity ${perplexity.toFixed(2)}` : "";
  $("tokens").replaceChildren(...spans);
  $("result").hidden = false;
  showAlternatives(spans.at(-1), scores, spans.length - 1);
}

// Wiring

onSubmit("chat-form", chat);
onSubmit("score-form", score);
onSubmit("key-form", () => {
  key = $("key").value;
  return connect();
});
$("stop").addEventListener("click", () => answering?.abort());
$("clear").addEventListener("click", () => {
  history = [];
  $("turns").replaceChildren();
});
for (const group of [$("tokens"), document.querySelector("nav")]) {
  group.addEventListener("keydown", ({ key: pressed, target }) => {
    ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[pressed]?.focus();
  });
}
const tabs = document.querySelectorAll("[role=tab]");
for (const chosen of tabs) {
  chosen.addEventListener("click", () => {
    for (const tab of tabs) {
      tab.ariaSelected = tab === chosen;
      $(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
    }
  });
}
reporting(connect);
