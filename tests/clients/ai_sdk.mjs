// Prints, as JSON, the streamed answer of a tool round trip and a typed result.
import { createAnthropic } from "@ai-sdk/anthropic";
import { openai } from "@ai-sdk/openai";
import { generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [provider, name, question, report, extract] = process.argv.slice(2);
const anthropic = createAnthropic({ baseURL: `${process.env.ANTHROPIC_BASE_URL}/v1` });
const model = { responses: openai, chat: openai.chat, messages: anthropic }[provider](name);

const get_weather = tool({
  description: "Get the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => (city.includes("Paris") ? report : "There is no such city."),
});
const run = streamText({
  model,
  temperature: 0,
  tools: { get_weather },
  stopWhen: stepCountIs(3),
  prompt: question,
});
let text = "";
for await (const piece of run.textStream) text += piece;

const output = Output.object({ schema: z.object({ city: z.string(), degrees: z.int() }) });
const typed = (await generateText({ model, temperature: 0, output, prompt: extract })).output;
console.log(JSON.stringify({ text, typed }));
