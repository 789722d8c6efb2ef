// For check-cluster: writes and reads numbered keys with ioredis's cluster client, and prints each number or error.

import assert from "node:assert/strict";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { Cluster } from "ioredis";

const nodes = process.argv.slice(2).map((port) => ({ host: "127.0.0.1", port: Number(port) }));
// `error` events are ignored, since the loop below reports every failed command.
const cluster = new Cluster(nodes).on("error", () => {});

for (let number = 0; ; number++) {
  try {
    await cluster.set(`ioredis:${number}`, number);
    assert.equal(await cluster.get(`ioredis:${number}`), String(number));
    process.stdout.write(`${number}\n`);
  } catch (error) {
    process.stdout.write(`${JSON.stringify(String(error))}\n`);
  }
  await sleep(5);
}
