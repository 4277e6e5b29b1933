// A shop's assistant: starts a run on a user's machine, follows its events and answers its tool.
//
// Usage: SOBA_HUB_URL=... SOBA_HUB_KEY=... node dist/shop.js USER "Where is order 7?"

import { setTimeout as sleep } from "node:timers/promises";
import createClient from "openapi-fetch";
import type { components, paths } from "./hub.js";

type Schemas = components["schemas"];

const MAX_RECONNECTS = 30;

const { SOBA_HUB_URL: baseUrl, SOBA_HUB_KEY: key } = process.env;
const [user, prompt] = process.argv.slice(2);
if (!baseUrl || !key || !user || !prompt) {
  console.error('Usage: SOBA_HUB_URL=... SOBA_HUB_KEY=... node dist/shop.js USER "question"');
  process.exit(2);
}
const hub = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${key}` } });

const lookupOrder: Schemas["AppTool"] = {
  name: "lookup_order",
  description: "Find an order.",
  parameters: {
    type: "object",
    properties: { number: { type: "integer" } },
    required: ["number"],
  },
};

class HubError extends Error {
  constructor({ error }: Schemas["Error"]) {
    const reasons = (error.passed_over ?? []).map((one) => `  ${one.runtime}: ${one.reason}`);
    super([`${error.code}: ${error.message}`, ...reasons].join("\n"));
  }
}

/** Yields the events in one response of server-sent events. */
async function* parseEvents(body: ReadableStream<BufferSource>): AsyncGenerator<Schemas["Event"]> {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const lines = (unfinished + chunk.value).split("\n");
      unfinished = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
      }
    }
  } finally {
    await reader.cancel();
  }
}

/** Yields each of a run's events once, and reconnects if the stream breaks. */
async function* follow(id: string): AsyncGenerator<Schemas["Event"]> {
  let seq = 0;
  for (let failures = 0; failures < MAX_RECONNECTS; failures++) {
    try {
      const { data, error, response } = await hub.GET("/v1/runs/{id}/events", {
        params: { path: { id }, header: { "Last-Event-ID": seq } },
        parseAs: "stream",
      });
      if (error && response.status < 500 && response.status !== 429) throw new HubError(error);
      for await (const event of data ? parseEvents(data) : []) {
        [seq, failures] = [event.seq, 0];
        yield event;
      }
    } catch (error) {
      if (!(error instanceof TypeError)) throw error; // fetch's error for a lost connection
    }
    await sleep(1000);
  }
  throw new Error("The hub cannot be reached.");
}

async function answer(call: Schemas["ToolRequested"]): Promise<void> {
  // The arguments are the model's, so check them.
  const { number } = call.arguments;
  const result = Number.isInteger(number)
    ? { text: JSON.stringify({ number, state: "shipped" }) }
    : { text: "`number` must be an integer.", is_error: true };
  const { error } = await hub.POST("/v1/runs/{id}/tool-results", {
    params: { path: { id: call.run_id } },
    body: { call_id: call.call_id, ...result },
  });
  if (error) throw new HubError(error);
}

async function ask(user: string, prompt: string): Promise<void> {
  const { data: run, error } = await hub.POST("/v1/runs", {
    body: { user, prompt, tools: [lookupOrder] },
  });
  if (error) throw new HubError(error);
  for await (const event of follow(run.id)) {
    switch (event.type) {
      // Not `text_delta`: a retry or a change of runtime voids those, and printed text stays.
      case "message":
        if (event.text) console.log(event.text);
        break;
      case "tool_requested":
        await answer(event);
        break;
      case "run_finished": {
        const { status, error, usage } = event.result;
        if (error) throw new Error(`${error.code}: ${error.message}`);
        console.log(`${status}, in ${usage.input_tokens + usage.output_tokens} tokens`);
        return;
      }
    }
  }
}

await ask(user, prompt).catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
