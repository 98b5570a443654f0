// The conversation lives in this page alone. Text only ever goes in through textContent.
const [log, form, message, send, temperature] = ["log", "form", "message", "send", "temperature"].map((id) =>
  document.getElementById(id),
);
const TURNS_SENT = 200;
let turns = [];
let replying = null;

function bubble(kind, text) {
  const element = Object.assign(document.createElement("p"), { className: kind, textContent: text });
  log.append(element);
  element.scrollIntoView();
  return element;
}

async function* pieces(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", block; !(block = await reader.read()).done; ) {
    const events = (rest + block.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((event) => event !== "data: [DONE]"))
      yield JSON.parse(event.slice("data: ".length)).choices[0].delta.content;
  }
}

async function ask(content) {
  const conversation = turns;
  const question = { role: "user", content };
  bubble("user", content);
  const reply = bubble("assistant", "");
  try {
    const messages = [...conversation.slice(-TURNS_SENT), question];
    const response = await fetch("v1/chat/completions", {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ messages, stream: true, temperature: temperature.valueAsNumber }),
      signal: replying.signal,
    });
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const piece of pieces(response)) {
      reply.textContent += piece;
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    if (error.name !== "AbortError") return reply.replaceWith(bubble("error", error.message));
  }
  conversation.push(question, { role: "assistant", content: reply.textContent });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (replying) return replying.abort();
  const content = message.value.trim();
  if (!content) return;
  [replying, message.value, send.textContent] = [new AbortController(), "", "Stop"];
  await ask(content);
  [replying, send.textContent] = [null, "Send"];
};

message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return; // Enter also picks a Chinese word
  event.preventDefault();
  if (!replying) form.requestSubmit();
};

document.getElementById("clear").onclick = () => {
  replying?.abort();
  turns = [];
  log.replaceChildren();
};

fetch("v1/models")
  .then((response) => response.json())
  .then((models) => (document.getElementById("name").textContent = models.data[0].id));
