// Shared by the applications: connection options, and the crash request protocol of check-applications.

import { once } from "node:events";
import process from "node:process";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

/** ioredis options with which a command is retried until the server has restarted. */
export const connectionOptions = {
  host: "127.0.0.1",
  port: Number(process.argv[2]),
  maxRetriesPerRequest: null,
  retryStrategy: () => 50,
};

/** Resolves once the server has been killed and restarted. */
export async function crashServer() {
  const lines = createInterface(process.stdin);
  process.stdout.write("crash\n");
  await once(lines, "line");
  lines.close();
}

/**
 * Handles an `error` event: ignores connection errors, which the crash causes, and logs all others.
 * @param {Error} error
 */
export function logUnexpectedError(error) {
  if (!/ECONNREFUSED|ECONNRESET|EPIPE/.test(error.message)) {
    process.stderr.write(`${error.stack}\n`);
  }
}

/**
 * Polls `condition` without a timeout: check-applications kills an application that runs for too long.
 * @param {() => Promise<boolean>} condition
 */
export async function waitUntil(condition) {
  while (!(await condition())) {
    await sleep(5);
  }
}

/** @param {number} count */
export function range(count) {
  return [...Array(count).keys()];
}
