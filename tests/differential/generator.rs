//! Generates commands from the templates of the command families. Some commands are mutated, so that no family has to
//! list its invalid forms.

use fastrand::Rng;

use crate::families::CommandFamily;
use crate::grammar::{Command, Template};
use crate::placeholders::COMMON_PLACEHOLDERS;

/// On average, one command in this many is generated from a rare template.
const RARE_ONE_IN: u32 = 100;
/// On average, one command in this many is mutated.
const MUTATED_ONE_IN: u32 = 6;

/// An infinite, deterministic sequence of commands.
pub struct CommandGenerator {
    rng: Rng,
    common_templates: Vec<Template>,
    rare_templates: Vec<Template>,
    invalid_argument_template: Template,
    exclusion_filters: Vec<fn(&Command) -> bool>,
}

impl CommandGenerator {
    pub fn new(families: &[&CommandFamily], seed: u64) -> CommandGenerator {
        let (mut common_templates, mut rare_templates) = (Vec::new(), Vec::new());
        for family in families {
            let placeholders = [family.placeholders, COMMON_PLACEHOLDERS].concat();
            common_templates.extend(family.commands.iter().map(|text| Template::parse(text, &placeholders)));
            rare_templates.extend(family.rare_commands.iter().map(|text| Template::parse(text, &placeholders)));
        }
        let exclusion_filters = families.iter().map(|family| family.is_excluded).collect();
        CommandGenerator {
            rng: Rng::with_seed(seed),
            common_templates,
            rare_templates,
            invalid_argument_template: Template::parse("{invalid-argument}", COMMON_PLACEHOLDERS),
            exclusion_filters,
        }
    }

    /// Generates the commands of one pipelined write.
    pub fn generate_pipeline(&mut self) -> Vec<Command> {
        let mut commands: Vec<Command> = (0..self.rng.usize(1..=40)).map(|_| self.generate_command()).collect();
        commands.retain(|command| !self.exclusion_filters.iter().any(|is_excluded| is_excluded(command)));
        commands
    }

    fn generate_command(&mut self) -> Command {
        let is_rare = self.rng.u32(..RARE_ONE_IN) == 0 && !self.rare_templates.is_empty();
        let templates = if is_rare { &self.rare_templates } else { &self.common_templates };
        let mut command = templates[self.rng.usize(..templates.len())].generate_command(&mut self.rng);
        if self.rng.u32(..MUTATED_ONE_IN) == 0 {
            self.mutate_command(&mut command);
        }
        command
    }

    /// Applies one mutation to the arguments. They are never reordered, since any number could become a TTL.
    fn mutate_command(&mut self, command: &mut Command) {
        let invalid_argument = self.invalid_argument_template.generate_command(&mut self.rng);
        if command.len() == 1 {
            return command.extend(invalid_argument);
        }
        let index = self.rng.usize(1..command.len());
        match self.rng.u8(..6) {
            0 => command.truncate(index),
            1 => drop(command.remove(index)),
            2 => command.extend(invalid_argument),
            3 => command.extend_from_within(index..),
            _ => drop(command.splice(index..=index, invalid_argument)),
        }
    }
}
