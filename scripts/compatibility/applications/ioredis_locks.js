// Checks ioredis with a typical Lua lock and rate limiter, under contention and across a server crash.

import assert from "node:assert/strict";
import { Redis } from "ioredis";
import { connectionOptions, crashServer, logUnexpectedError, range, waitUntil } from "./harness.js";

const RELEASE_LOCK_LUA = "if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end return 0";
const RATE_LIMIT_LUA = `
  local window = cjson.decode(redis.call('GET', KEYS[1]) or '{"used":0}')
  if window.used >= tonumber(ARGV[1]) then return 0 end
  window.used = window.used + 1
  redis.call('SET', KEYS[1], cjson.encode(window), 'EX', 3600)
  return 1`;
const scripts = {
  releaseLock: { lua: RELEASE_LOCK_LUA, numberOfKeys: 1 },
  consumeQuota: { lua: RATE_LIMIT_LUA, numberOfKeys: 1 },
};

/** @typedef {(key: string, argument: string | number) => Promise<number>} Script */
/** @typedef {Redis & Record<keyof typeof scripts, Script>} Client */
const clients = range(8).map(
  () => /** @type {Client} */ (new Redis({ ...connectionOptions, scripts }).on("error", logUnexpectedError)),
);
const [firstClient, secondClient] = clients;

/**
 * @param {Client} client
 * @param {string} token
 */
async function acquireLock(client, token) {
  return (await client.set("lock", token, "PX", 600_000, "NX")) === "OK";
}

/** Each client increments a counter 25 times with GET and SET, which would lose updates without the lock. */
async function incrementWithLock() {
  const incrementCounter = async (/** @type {Client} */ client, /** @type {number} */ id) => {
    for (const round of range(25)) {
      await waitUntil(() => acquireLock(client, `${id}:${round}`));
      await client.set("counter", Number(await client.get("counter")) + 1);
      assert.equal(await client.releaseLock("lock", `${id}:${round}`), 1);
    }
  };
  await Promise.all(clients.map(incrementCounter));
}

/** Sends 80 concurrent requests to a rate limiter with a quota of 100, and returns how many it allows. */
async function countAllowedRequests() {
  const requests = clients.flatMap((client) => range(10).map(() => client.consumeQuota("window", 100)));
  return (await Promise.all(requests)).filter(Boolean).length;
}

await incrementWithLock();
assert.equal(await countAllowedRequests(), 80);
assert(await acquireLock(firstClient, "holder"));

await crashServer();

assert(!(await acquireLock(secondClient, "contender")), "the lock must persist across the crash");
assert((await secondClient.pttl("lock")) > 0, "the lock's TTL must persist across the crash");
assert.equal(await secondClient.releaseLock("lock", "contender"), 0);
assert.equal(await firstClient.releaseLock("lock", "holder"), 1);
assert.equal(await countAllowedRequests(), 20);
await incrementWithLock();
assert.deepEqual(await firstClient.multi().get("counter").exists("lock").exec(), [
  [null, "400"],
  [null, 0],
]);
await Promise.all(clients.map((client) => client.quit()));
