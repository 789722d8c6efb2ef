//! A replica that defers the commands of its primary's stream, while its own clients read and its link fails.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;
use fastrand::Rng;

use super::history::{Dataset, History};
use super::node::Node;
use super::workload::Workload;
use crate::commands::testing::Harness;
use crate::engine::{ClientId, Engine, ReplayFailure, Replayer, ReplyBatch};
use crate::net::Address;
use crate::protocol::encode_command;
use crate::store::Millis;

const READER_COUNT: usize = 2;
/// The replica's clock is ahead, so that it holds keys that have expired only by that clock.
const CLOCK_SKEW_MS: Millis = 10;

enum StreamItem {
    Commands(Bytes),
    Checkpoint { index: usize, cutoff: Millis },
}

pub struct Replica {
    pub node: Node,
    replayer: Replayer,
    primary_client: ClientId,
    unapplied_items: VecDeque<StreamItem>,
    /// The number of times that the stream has stopped for a job or a key lock.
    pub stream_wait_count: u64,
}

fn add_primary_client(engine: &mut Engine) -> ClientId {
    let address = Address::Tcp(([127, 0, 0, 1], 1).into());
    engine.add_primary_client(address.clone(), address)
}

impl Replica {
    pub fn new(mut harness: Harness) -> Self {
        harness.host.clock.now_ms += CLOCK_SKEW_MS;
        harness.assert_replies(&[("REPLICAOF 127.0.0.1 1", "+OK")]);
        let (primary_client, mut node) = (add_primary_client(&mut harness.engine), Node::new(harness));
        (0..READER_COUNT).for_each(|_| _ = node.connect_client());
        Self {
            node,
            replayer: Replayer::default(),
            primary_client,
            unapplied_items: VecDeque::new(),
            stream_wait_count: 0,
        }
    }

    pub fn receive_commands(&mut self, commands: Bytes) {
        match self.unapplied_items.back_mut() {
            _ if commands.is_empty() => {}
            Some(StreamItem::Commands(earlier_commands)) => {
                *earlier_commands = [mem::take(earlier_commands), commands].concat().into()
            }
            _ => self.unapplied_items.push_back(StreamItem::Commands(commands)),
        }
    }

    /// Adds a dataset to checkpoint `index`, once the commands received so far are applied.
    pub fn schedule_checkpoint(&mut self, index: usize, cutoff: Millis) {
        self.unapplied_items.push_back(StreamItem::Checkpoint { index, cutoff });
    }

    pub fn is_idle(&self) -> bool {
        self.unapplied_items.is_empty() && self.node.harness.engine.deferred.is_idle()
    }

    /// Starts a read, or replaces the link to the primary as a partial resync does.
    pub fn run_disturbance(&mut self, rng: &mut Rng, workload: &mut Workload) {
        let reader = rng.usize(..READER_COUNT);
        if rng.u8(..4) == 0 {
            self.node.harness.engine.disconnect_client(self.primary_client);
            self.primary_client = add_primary_client(&mut self.node.harness.engine);
        } else if self.node.connections[reader].input.is_empty() {
            let args = workload.generate_read().remove(0).args;
            encode_command(&mut self.node.connections[reader].input, args.iter().map(Vec::as_slice));
            let replies = self.node.execute_input(reader);
            self.discard_replies(replies);
        }
    }

    pub fn run_step(&mut self, rng: &mut Rng, history: &mut History) {
        if rng.bool() {
            self.node.start_random_task(rng);
        }
        let replies = self.node.run_job_step(rng);
        self.discard_replies(replies);
        self.apply_stream(rng, history);
        let replies = self.node.finish_tick();
        self.discard_replies(replies);
        let replies = self.node.execute_input(rng.usize(..READER_COUNT));
        self.discard_replies(replies);
        self.node.take_log();
    }

    fn discard_replies(&mut self, replies: ReplyBatch) {
        for chunk in &replies.chunks {
            if let Some(connection) = self.node.connections.get_mut(chunk.socket_fd as usize) {
                connection.receive_chunk(chunk, &replies.output);
                connection.output.clear();
            }
        }
    }

    fn apply_stream(&mut self, rng: &mut Rng, history: &mut History) {
        let (Harness { engine, host, .. }, client) = (&mut self.node.harness, self.primary_client);
        match self.unapplied_items.pop_front_if(|_| !engine.is_replay_waiting(client)) {
            Some(StreamItem::Commands(commands)) => {
                let deadline_us = Some(if rng.bool() { 0 } else { i64::MAX });
                let on_failure = &mut |failure: ReplayFailure| Err(failure.error);
                let applied_len = (self.replayer)
                    .replay_as_client(engine, host, client, (&commands).into(), deadline_us, on_failure)
                    .expect("a replicated command failed");
                if applied_len < commands.len() {
                    self.unapplied_items.push_front(StreamItem::Commands(commands.slice(applied_len..)));
                }
                self.stream_wait_count += u64::from(engine.is_replay_waiting(client));
            }
            Some(StreamItem::Checkpoint { index, cutoff }) => {
                history.checkpoints[index].push(("the replica", Dataset::from_keyspace(&engine.keyspace, cutoff)))
            }
            None => {}
        }
    }
}
