// Checks BullMQ with prioritised, retried, delayed and dependent jobs, and that a server crash loses no job.

import assert from "node:assert/strict";
import { FlowProducer, Queue, QueueEvents, Worker } from "bullmq";
import { connectionOptions, crashServer, logUnexpectedError, range, waitUntil } from "./harness.js";

/** @param {string} name */
function openQueue(name) {
  return new Queue(name, { connection: connectionOptions }).on("error", logUnexpectedError);
}

/**
 * Runs a worker until `jobCount` jobs of `queue` have completed, and asserts that no other jobs remain.
 * @param {Queue} queue
 * @param {number} jobCount
 * @param {import("bullmq").Processor} processor
 * @param {Partial<import("bullmq").WorkerOptions>} options
 */
async function drainQueue(queue, jobCount, processor, options = {}) {
  const worker = new Worker(queue.name, processor, { connection: connectionOptions, ...options });
  worker.on("error", logUnexpectedError);
  await waitUntil(async () => (await queue.getCompletedCount()) === jobCount);
  await worker.close();
  assert.equal(await queue.getJobCountByTypes("waiting", "active", "delayed", "prioritized", "failed"), 0);
}

async function checkPriorities() {
  const queue = openQueue("priorities");
  const priorities = range(30).map((number) => 1 + ((number * 7) % 10));
  await queue.addBulk(priorities.map((priority) => ({ name: "job", data: priority, opts: { priority } })));
  /** @type {number[]} */
  const processedPriorities = [];
  await drainQueue(queue, priorities.length, async (job) => processedPriorities.push(job.data));
  assert.deepEqual(
    processedPriorities,
    priorities.toSorted((a, b) => a - b),
  );
  await queue.close();
}

async function checkRetriesAndDelays() {
  const queue = openQueue("retries");
  const events = new QueueEvents(queue.name, { connection: connectionOptions, lastEventId: "0" });
  const data = { text: 'naïve "/\n', list: [1.5, null, {}] };
  const flakyJob = await queue.add("flaky", data, { attempts: 3, backoff: { type: "exponential", delay: 50 } });
  const delayedJob = await queue.add("delayed", {}, { delay: 300 });
  const result = flakyJob.waitUntilFinished(events);
  await drainQueue(queue, 2, async (job) => {
    if (job.name === "flaky" && job.attemptsMade < 2) {
      throw new Error("simulated failure");
    }
    return job.name === "flaky" ? [job.attemptsMade, job.data] : Date.now();
  });
  assert.deepEqual(await result, [2, data]);
  assert((await queue.getJob(String(delayedJob.id)))?.returnvalue >= delayedJob.timestamp + 300);
  await Promise.all([events.close(), queue.close()]);
}

async function checkDependencies() {
  const queue = openQueue("flow");
  const flowProducer = new FlowProducer({ connection: connectionOptions });
  const children = range(5).map((number) => ({ name: "part", queueName: queue.name, data: { number } }));
  const { job: parent } = await flowProducer.add({ name: "sum", queueName: queue.name, children });
  await drainQueue(queue, children.length + 1, async (job) =>
    job.name === "part" ? job.data.number : Object.values(await job.getChildrenValues()).reduce((a, b) => a + b),
  );
  assert.equal((await queue.getJob(String(parent.id)))?.returnvalue, 10);
  await Promise.all([flowProducer.close(), queue.close()]);
}

async function checkCrashRecovery() {
  const queue = openQueue("crash");
  const numbers = range(600);
  const jobOptions = [{}, { priority: 5 }, { delay: 1000 }, { attempts: 5, backoff: 100 }];
  await queue.addBulk(
    numbers.map((number) => ({ name: "job", data: { number }, opts: jobOptions[number % jobOptions.length] })),
  );
  let startedCount = 0;
  /** @type {import("bullmq").Processor} */
  const processor = async (job) => {
    // This job stays active throughout the crash. The other jobs continue until they lose the connection.
    if (++startedCount === 100) {
      await crashServer();
    }
    if (job.opts.backoff && job.attemptsMade === 0) {
      throw new Error("simulated failure");
    }
    return job.data.number;
  };
  // If the crash interrupts the delivery of a job to the worker, the job is retried when its lock expires.
  const recoveryOptions = { lockDuration: 4000, stalledInterval: 500, maxStalledCount: 10, runRetryDelay: 100 };
  await drainQueue(queue, numbers.length, processor, { concurrency: 8, ...recoveryOptions });
  const results = (await queue.getCompleted()).map((job) => job.returnvalue);
  assert.deepEqual(
    results.toSorted((a, b) => a - b),
    numbers,
  );
  await queue.close();
}

await checkPriorities();
await checkRetriesAndDelays();
await checkDependencies();
await checkCrashRecovery();
