// An agent as a program: the item comes on standard input, and the last line is the reward.
const { OPENAI_BASE_URL, OPENAI_API_KEY, OPENAI_MODEL } = process.env;
const item = JSON.parse(require("node:fs").readFileSync(0, "utf8"));

fetch(`${OPENAI_BASE_URL}/chat/completions`, {
  method: "POST",
  headers: { Authorization: `Bearer ${OPENAI_API_KEY}`, "Content-Type": "application/json" },
  body: JSON.stringify({ model: OPENAI_MODEL, messages: [{ role: "user", content: item.prompt }] }),
}).then(async (response) => {
  const reply = (await response.json()).choices[0].message.content;
  console.log("what it prints before is passed over");
  console.log(Buffer.from(reply).reduce((sum, byte) => sum + byte, 0) % 17);
});
