// Takes the models to try as its arguments, and prints what each scenario gives as JSON.
import { anthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { Output, embedMany, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

globalThis.AI_SDK_LOG_WARNINGS = false;

const prompt = "What is the weather in Oslo?";
const output = Output.object({ schema: z.object({ city: z.string(), degrees: z.number() }) });
const get_weather = tool({
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `sunny in ${city}`,
});
const withTool = { prompt, tools: { get_weather }, stopWhen: stepCountIs(3) };

const scenarios = {
  async text_two_turns(id, headers) {
    const first = await generateText({ model: openai(id), headers, prompt });
    const messages = [
      { role: "user", content: prompt },
      ...first.response.messages,
      { role: "user", content: "And tomorrow?" },
    ];
    return (await generateText({ model: openai(id), headers, messages })).text;
  },
  tool: async (id, headers) => (await generateText({ model: openai(id), headers, ...withTool })).text,
  tool_stream: (id, headers) => streamText({ model: openai(id), headers, ...withTool }).text,
  tool_chat: (id, headers) => streamText({ model: openai.chat(id), headers, ...withTool }).text,
  tool_anthropic: (id, headers) => streamText({ model: anthropic(id), headers, ...withTool }).text,
  typed: async (id, headers) =>
    (await generateText({ model: openai(id), headers, prompt, output })).output,
  embed: async (id, headers) =>
    (await embedMany({ model: openai.embedding(id), headers, values: ["one", "three"] })).embeddings,
};

const results = {};
for (const [name, scenario] of Object.entries(scenarios)) {
  results[name] = {};
  for (const id of process.argv.slice(2)) {
    if ((name === "embed") !== id.endsWith("embedder")) continue;
    const headers = id.startsWith("hosted") ? { "Soba-Accept": "hosted" } : {};
    try {
      results[name][id] = await scenario(id, headers);
    } catch (error) {
      results[name][id] = `${error} ${error.cause ?? ""}`;
    }
  }
}
console.log(JSON.stringify(results));
