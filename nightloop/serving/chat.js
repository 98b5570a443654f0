// The conversation lives in this tab alone, and outlasts a reload. Text only ever goes in as text nodes.
const byId = (id) => document.getElementById(id);
const [log, form, message, send, stop] = ["log", "form", "message", "send", "stop"].map(byId);
const [temperature, maxTokens] = ["temperature", "max_tokens"].map(byId);
const KEPT_FIELDS = [temperature, maxTokens, message];
const STORAGE_KEY = "nightloop-chat";
const EXCHANGES_SENT = 100;
const PIXELS_FROM_END = 4;

// Why a reply is not whole.
const TOO_LONG = { text: "Cut short: the reply reached Max tokens.", failed: false };
const STOPPED = { text: "Cut short: you stopped the reply.", failed: false };
const LOST = { text: "Cut short: the connection to the server was lost.", failed: true };
const UNREACHABLE = { text: "The server cannot be reached. Is nightloop serve running?", failed: true };

let exchanges = []; // each is { question, reply, note }, and a whole reply has no note
let replying = null; // the AbortController of the reply that is arriving

function save() {
  const fields = Object.fromEntries(KEPT_FIELDS.map((field) => [field.id, field.value]));
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ exchanges, fields }));
  } catch (error) {
    console.warn("The conversation will not outlast a reload.", error); // storage is full, or forbidden
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    if (!saved) return;
    exchanges = saved.exchanges;
    for (const field of KEPT_FIELDS) field.value = saved.fields[field.id];
  } catch (error) {
    console.warn("The conversation could not be restored.", error);
  }
}

function element(tag, className, textContent) {
  return Object.assign(document.createElement(tag), { className, textContent });
}

/** Changes the log, and follows its end unless the reader has scrolled away from there. */
function changeLog(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight <= PIXELS_FROM_END;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function showExchange(exchange) {
  const bubble = element("p", "assistant", exchange.reply);
  log.append(element("p", "user", exchange.question), bubble);
  return bubble;
}

function showNote(exchange, bubble) {
  if (!exchange.note) return;
  const note = element("div", exchange.note.failed ? "note error" : "note", exchange.note.text);
  if (exchange === exchanges.at(-1)) {
    const retry = element("button", "retry", "Retry");
    retry.onclick = () => {
      if (!form.reportValidity()) return;
      note.remove();
      answer(exchange, bubble);
    };
    note.append(retry);
  }
  bubble.after(note);
}

function showReplying(controller) {
  replying = controller;
  send.disabled = Boolean(controller);
  stop.hidden = !controller;
}

/** Asks the server for a reply to the last question. A question that got no reply is left out of the history. */
function request(signal) {
  const answered = exchanges.slice(0, -1).filter((exchange) => exchange.reply);
  const messages = answered.slice(-EXCHANGES_SENT).flatMap((exchange) => [
    { role: "user", content: exchange.question },
    { role: "assistant", content: exchange.reply },
  ]);
  messages.push({ role: "user", content: exchanges.at(-1).question });
  const sampling = { temperature: temperature.valueAsNumber, max_tokens: maxTokens.valueAsNumber };
  return fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ messages, stream: true, ...sampling }),
    signal,
  });
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let block = await reader.read(); !block.done; block = await reader.read()) {
    const lines = (unfinished + block.value).split("\n\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line !== "data: [DONE]") yield JSON.parse(line.slice("data: ".length));
    }
  }
}

/** Streams a reply into an exchange. What an earlier try left there stays until the server has answered. */
async function receive(exchange, bubble, signal) {
  const response = await request(signal).catch(() => null);
  if (!response) return UNREACHABLE;
  if (!response.ok) return { text: (await response.json()).error.message, failed: true };
  exchange.reply = "";
  bubble.replaceChildren();
  for await (const event of events(response)) {
    if (event.error) return { text: event.error.message, failed: true };
    const [choice] = event.choices;
    exchange.reply += choice.delta.content;
    changeLog(() => bubble.append(choice.delta.content));
    if (choice.finish_reason) return choice.finish_reason === "length" ? TOO_LONG : null;
  }
  return LOST;
}

async function answer(exchange, bubble) {
  showReplying(new AbortController());
  const { signal } = replying;
  exchange.note = LOST; // which is what a reload in the middle will find
  save();
  const note = await receive(exchange, bubble, signal).catch(() => LOST);
  exchange.note = signal.aborted ? STOPPED : note;
  changeLog(() => showNote(exchange, bubble));
  showReplying(null);
  save();
}

form.onsubmit = (event) => {
  event.preventDefault();
  const question = message.value.trim();
  if (replying || !question) return;
  message.value = "";
  log.querySelector(".retry")?.remove();
  const exchange = { question, reply: "", note: null };
  exchanges.push(exchange);
  const bubble = showExchange(exchange);
  log.scrollTop = log.scrollHeight;
  answer(exchange, bubble);
};

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return; // Enter also picks a Chinese word
  event.preventDefault();
  form.requestSubmit();
};

stop.onclick = () => replying?.abort();

byId("clear").onclick = () => {
  replying?.abort();
  exchanges = [];
  log.replaceChildren();
  save();
};

addEventListener("change", save);
addEventListener("pagehide", save);

restore();
for (const exchange of exchanges) showNote(exchange, showExchange(exchange));
log.scrollTop = log.scrollHeight;

fetch("v1/models")
  .then((response) => response.json())
  .then((models) => (byId("name").textContent = models.data[0].id));
