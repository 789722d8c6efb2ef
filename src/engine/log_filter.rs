//! Selects the part of the change log that a slot migration forwards.

use super::args::Span;
use super::replay::REPLAY_LIMITS;
use super::{Args, CommandTable, KeyFlags};
use crate::protocol::request::parse_frame_fast_path;
use crate::store::{SlotSet, compute_key_slot};

impl CommandTable {
    /// Returns the commands in `log` whose keys are in `slots`. Commands without keys, such as MULTI, are omitted.
    /// Fails if a command cannot be forwarded, although it may modify one of those keys.
    pub fn select_slot_commands(&self, mut log: &[u8], slots: &SlotSet) -> Result<Vec<u8>, &'static str> {
        let (mut selected_commands, mut spans) = (Vec::new(), Vec::new());
        while !log.is_empty() {
            spans.clear();
            let len = parse_frame_fast_path(log, REPLAY_LIMITS, |range| spans.push(Span::new(range)));
            let frame = log.split_off(..len.expect("the log contains only complete commands")).unwrap_or_default();
            let args = Args { frame: frame.into(), spans: &spans };
            let id = self.resolve_replayed_command(self.original_table().find_command(&args), &args);
            let (mut has_selected_key, mut has_other_key) = (false, false);
            self[id.ok_or("propagating an unknown command")?].visit_keys(&args, |index, flags| {
                if !flags.contains(KeyFlags::NOT_KEY) {
                    let is_selected = slots.contains(compute_key_slot(args.at(index)));
                    (has_selected_key, has_other_key) = (has_selected_key | is_selected, has_other_key | !is_selected);
                }
            });
            match (has_selected_key, has_other_key) {
                (true, true) => return Err("propagating cross slot command"),
                (true, false) => selected_commands.extend_from_slice(frame),
                (false, _) => {}
            }
        }
        Ok(selected_commands)
    }
}
