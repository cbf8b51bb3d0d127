// A client made from the .proto files alone. It declares a tool, runs Python that calls it, and answers.

import { fileURLToPath } from "node:url";

import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

import type { AttachResponse__Output as AttachResponse } from "./generated/executor_api/v1/AttachResponse.js";
import type { CreateSessionResponse__Output as Created } from "./generated/executor_api/v1/CreateSessionResponse.js";
import type { ExecutorServiceClient } from "./generated/executor_api/v1/ExecutorService.js";
import type { StepResult__Output as StepResult } from "./generated/executor_api/v1/StepResult.js";
import type { ToolCall__Output as ToolCall } from "./generated/executor_api/v1/ToolCall.js";
import type { ToolReply } from "./generated/executor_api/v1/ToolReply.js";
import type { Value__Output as Value } from "./generated/executor_api/v1/Value.js";
import type { ProtoGrpcType } from "./generated/service.js";

const PRICES = new Map([["tea", 4], ["cake", 7]]);

const PRICE_TOOL = {
  name: "price",
  description: "The price of some number of an item.",
  // The order of the properties names Python's positional arguments.
  parametersSchema: JSON.stringify({
    type: "object",
    properties: { item: { type: "string" }, count: { type: "integer" } },
    required: ["item"],
  }),
};

const CODE = `
total = price("tea", 2) + price(item="cake")
try:
    price("caviar")
except ValueError as error:
    print("refused:", error)
final_answer({"total": total})
`;

/** The arguments come from the sandbox, and the server does not check them against the schema. */
function price({ item, count = 1 }: Record<string, unknown>): number {
  const each = typeof item === "string" ? PRICES.get(item) : undefined;
  if (each === undefined) throw new Error(`we do not sell ${item}`);
  if (typeof count !== "number") throw new Error("count must be a number");
  return each * count;
}

function read(value: Value | null) {
  if (!value || value.chunked) throw new Error("this example reads only values of up to 1 MiB");
  return JSON.parse(value.json);
}

function answer(call: ToolCall): ToolReply {
  const { step, callId } = call;
  try {
    return { step, callId, value: { json: JSON.stringify(price(read(call.arguments))), plain: true } };
  } catch (error) {
    return { step, callId, error: { type: "ValueError", message: (error as Error).message } };
  }
}

function connect(address: string): ExecutorServiceClient {
  const definition = loadSync("executor_api/v1/service.proto", {
    includeDirs: [fileURLToPath(new URL("../../../proto", import.meta.url))],
    // As in the `types` script of package.json.
    longs: String,
    enums: String,
    defaults: true,
    oneofs: true,
  });
  const api = (grpc.loadPackageDefinition(definition) as unknown as ProtoGrpcType).executor_api.v1;
  const credentials = address.startsWith("https://")
    ? grpc.credentials.createSsl()
    : grpc.credentials.createInsecure();
  return new api.ExecutorService(address.replace(/^https?:\/\//, ""), credentials);
}

const client = connect(process.env.SANDGATE_SERVER || "127.0.0.1:50051");
const metadata = new grpc.Metadata();
if (process.env.SANDGATE_TOKEN) metadata.set("authorization", `Bearer ${process.env.SANDGATE_TOKEN}`);

/** Turns one of grpc-js's calls with a callback into a promise. */
function call<T>(begin: (done: grpc.requestCallback<T>) => void): Promise<T> {
  return new Promise((resolve, reject) => begin((error, reply) => (error ? reject(error) : resolve(reply!))));
}

async function runStep(sessionId: string, code: string): Promise<StepResult> {
  const stream = client.attach(metadata);
  stream.write({ sessionId, step: { code, streamOutput: true, valueOptions: { plainJson: true } } });
  let result: StepResult | undefined;
  for await (const event of stream as AsyncIterable<AttachResponse>) {
    // What a sandbox prints may hold terminal control codes.
    if (event.output) process.stdout.write(event.output.text.replace(/[^\P{Cc}\n\t]/gu, ""));
    if (event.toolCall) stream.write({ toolReply: answer(event.toolCall) });
    if (event.result) {
      result = event.result;
      stream.end();
    }
  }
  if (!result) throw new Error("the stream ended with no result");
  return result;
}

async function main(profile: string): Promise<void> {
  const created = await call<Created>((done) => client.createSession({ profile }, metadata, done));
  const sessionId = created.session!.id;
  try {
    await call((done) => client.sendTools(metadata, done).end({ sessionId, tool: PRICE_TOOL }));
    const result = await runStep(sessionId, CODE);
    if (result.error) throw new Error(result.error.message);
    console.log("answer:", read(result.value));
  } finally {
    await call((done) => client.deleteSession({ sessionId }, metadata, done));
  }
}

try {
  await main(process.argv[2] ?? "");
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
} finally {
  client.close();
}
