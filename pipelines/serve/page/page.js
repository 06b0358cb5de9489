// Whatever comes from the model or the user reaches the page through textContent only.
const $ = (id) => document.getElementById(id);
let key = "";

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// `fetch` and its readers raise a TypeError for any fault of the connection, in words that help nobody.
async function connected(pending) {
  try {
    return await pending;
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    throw new Error("The server cannot be reached. Check that `pipelines serve` is running, then try again.");
  }
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const sent = body && JSON.stringify({ ...body, model: $("models").value || undefined });
  const request = { method: body ? "POST" : "GET", headers, body: sent, signal };
  const response = await connected(fetch(path, request));
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    throw new Error(key ? "That key was not accepted." : "");
  }
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (response.status === 413 || error?.code === "context_length_exceeded") {
    const remedy = body.messages?.length > 1 ? "Shorten it, or start a new chat." : "Shorten it.";
    throw new Error(`This text is too long for the model's context. ${remedy}`);
  }
  throw new Error(error?.message ?? `The server answered with status ${response.status}. Try again.`);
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
  const { data } = await (await call("v1/models")).json();
  const generating = data.filter(({ tasks }) => tasks.includes("generate"));
  const listed = generating.length ? generating : data.slice(0, 1);
  $("models").replaceChildren(...listed.map(({ id }) => new Option(id, id)));
  $("models").value = listed.findLast(({ parent }) => !parent).id; // As for a request that names none
  $("models").hidden = listed.length < 2;
  $("model").textContent = listed.length < 2 ? listed[0].id : "";
  $("key-form").hidden = true;
  document.querySelector("section:not([hidden]) textarea").focus();
}

// Chat

const CUT_SHORT = "This reply was cut off at the model's length limit. Start a new chat to make room.";
let history = [];
let answering = null;

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await connected(reader.read()); !part.done; part = await connected(reader.read())) {
    const blocks = (pending + part.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection ended before the answer did. Check the server, then try again.");
}

function setAnswering(controller) {
  answering = controller;
  $("send").disabled = $("clear").disabled = !!controller;
  $("stop").disabled = !controller;
  $("turns").ariaBusy = !!controller;
}

function scrollToEnd() {
  window.scrollTo(0, document.documentElement.scrollHeight);
}

// Keeps the end in view through a change, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = window.scrollY + window.innerHeight >= document.documentElement.scrollHeight - 2;
  change();
  if (atEnd && !$("chat").hidden) scrollToEnd();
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
    const reasoning = element("details", "", "reasoning");
    const thought = element("p", "");
    reasoning.append(element("summary", "Reasoning"), thought);
    history.push(question, answer);
    $("turns").append(element("p", question.content, "user"), shown);
    $("message").value = "";
    scrollToEnd();
    for await (const event of events(response)) {
      const { delta, finish_reason: reason } = event.choices[0];
      answer.content += delta.content;
      following(() => {
        if (delta.reasoning_content) {
          if (!reasoning.isConnected) shown.before(reasoning);
          thought.textContent += delta.reasoning_content;
        }
        shown.textContent = answer.content;
        if (reason === "length") shown.after(element("p", CUT_SHORT, "notice"));
      });
    }
  } finally {
    setAnswering(null);
    if ($("key-form").hidden) $("message").focus({ preventScroll: true });
  }
}

// Probabilities

const percent = (logprob) =>
  logprob < -14 ? "<0.0001%" : `${(100 * Math.exp(logprob)).toFixed(logprob < -6 ? 4 : 1)}%`;
const shade = (logprob) => `p${[0.5, 0.1, 0.01, 0].findIndex((floor) => Math.exp(logprob) >= floor)}`;

let scoring = null;

// The API spells part of a character as bytes:\xf0\x9f, and a token that would print like another as token_id:123.
function label(token) {
  if (/^token_id:\d+$/.test(token)) return `token number ${token.slice("token_id:".length)}`;
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(token)) return JSON.stringify(token);
  return `part of a character (${token.split("\\x").slice(1).join(" ").toUpperCase()})`;
}

// Tokens that share a character, or an emoji made of several, form one group with their text.
function groups(text, scores) {
  const characters = [...text]; // Offsets count code points.
  const starts = new Set();
  let offset = 0;
  for (const { segment } of new Intl.Segmenter().segment(text)) {
    starts.add(offset);
    offset += [...segment].length;
  }
  const found = [];
  scores.tokens.forEach((token, i) => {
    const start = scores.text_offset[i];
    const continues = /^bytes:\\x[89ab]/.test(token) || !starts.has(start) || start === found.at(-1)?.start;
    if (continues && found.length) found.at(-1).tokens.push(i);
    else found.push({ start, tokens: [i] });
  });
  return found.map(({ start, tokens }, i) => ({ tokens, text: characters.slice(start, found[i + 1]?.start).join("") }));
}

function showAlternatives(scores, i, subject) {
  const logprob = scores.token_logprobs[i];
  const verdict = logprob === null ? "is first, so nothing predicts it" : `had a probability of ${percent(logprob)}`;
  $("alternatives").caption.textContent = `${subject} ${verdict}`;
  const rows = Object.entries(scores.top_logprobs[i] ?? {}).sort((a, b) => b[1] - a[1]).map(([token, value]) => {
    const row = element("tr", "", token === scores.tokens[i] ? "actual" : "");
    const bar = element("td", "");
    bar.append(Object.assign(document.createElement("meter"), { value: Math.exp(value), ariaHidden: true }));
    row.append(element("td", label(token)), bar, element("td", percent(value)));
    return row;
  });
  $("alternatives").tBodies[0].replaceChildren(...rows);
}

function choose(span, scores, { tokens, text }) {
  for (const other of $("tokens").querySelectorAll(".chosen")) {
    Object.assign(other, { tabIndex: -1 }).classList.remove("chosen");
  }
  Object.assign(span, { tabIndex: 0 }).classList.add("chosen");
  const buttons = tokens.length < 2 ? [] : tokens.map((i, number) => {
    const button = element("button", `Part ${number + 1}`);
    button.addEventListener("click", () => {
      for (const each of buttons) each.ariaPressed = each === button;
      showAlternatives(scores, i, `Part ${number + 1} of ${tokens.length} of ${JSON.stringify(text)}`);
    });
    return button;
  });
  $("parts").replaceChildren(...buttons);
  if (buttons.length) buttons[0].click();
  else showAlternatives(scores, tokens[0], label(scores.tokens[tokens[0]]));
}

function showScores({ text, logprobs: scores }) {
  const known = (values) => values.filter((value) => value !== null);
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const found = groups(text, scores);
  const spans = found.map((group) => {
    const logprobs = known(group.tokens.map((i) => scores.token_logprobs[i]));
    const span = element("span", group.text, logprobs.length ? shade(sum(logprobs)) : "");
    span.classList.toggle("newline", group.text.startsWith("\n"));
    Object.assign(span, { tabIndex: -1, role: "button" });
    span.addEventListener("focus", () => {
      choose(span, scores, group);
      const covered = span.getBoundingClientRect().bottom - $("details").getBoundingClientRect().top;
      if (covered > 0) window.scrollBy(0, covered + 8);
    });
    return span;
  });
  const all = known(scores.token_logprobs);
  const perplexity = Math.exp(-sum(all) / all.length);
  $("summary").textContent = all.length ? `${all.length} tokens scored, perplexity ${perplexity.toFixed(2)}` : "";
  $("tokens").replaceChildren(...spans);
  $("result").hidden = false;
  choose(spans.at(-1), scores, found.at(-1));
}

function setScoring(controller) {
  scoring = controller;
  $("scoring").hidden = !controller;
  $("result").ariaBusy = !!controller;
}

async function score() {
  scoring?.abort();
  const own = new AbortController();
  setScoring(own);
  try {
    const body = { prompt: $("text").value, max_tokens: 0, echo: true, logprobs: 5 };
    const reply = await connected((await call("v1/completions", body, own.signal)).json());
    if (scoring === own) showScores(reply.choices[0]);
  } finally {
    if (scoring === own) setScoring(null);
  }
}

// Wiring

onSubmit("chat-form", chat);
onSubmit("score-form", score);
onSubmit("key-form", () => {
  key = $("key").value;
  return connect();
});
$("models").addEventListener("change", () => {
  scoring?.abort();
  $("result").hidden = true; // Those were another model's scores.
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
    $("error").textContent = "";
  });
}
reporting(connect);
