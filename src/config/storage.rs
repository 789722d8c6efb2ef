//! Codecs for the persistence and shutdown settings.

use super::codec::TextCodec;
use super::value_domain::ValueDomain;

/// Returns true if `text` is a single file name: not empty, `.` or `..`, and without a path separator or NUL.
pub fn is_file_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '\\', '\0'])
}

/// The codec for the name of a file in `dir`. The field is the setting's name, for error messages.
pub(super) struct FileName(pub &'static str);

impl TextCodec<String> for FileName {
    fn parse(&self, text: &str) -> Result<String, String> {
        is_file_name(text)
            .then(|| text.to_owned())
            .ok_or_else(|| format!("{} can't be a path, just a filename", self.0))
    }

    fn format_text(&self, value: &String) -> String {
        value.clone()
    }

    fn document_syntax(&self) -> String {
        "a file name, not a path".to_owned()
    }

    fn is_free_text(&self) -> bool {
        true
    }
}

/// A save is due when `seconds` have elapsed since the last save, and at least `changes` changes were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SavePoint {
    pub seconds: u64,
    pub changes: u64,
}

/// The codec for `save`: pairs of seconds and changes. Directives accumulate, and an empty one clears the list.
pub(super) struct SavePointsCodec;

impl TextCodec<Vec<SavePoint>> for SavePointsCodec {
    fn parse(&self, text: &str) -> Result<Vec<SavePoint>, String> {
        let parse_point = |pair: &[&str]| match pair {
            [seconds, changes] => Some(SavePoint {
                seconds: seconds.parse().ok().filter(|&seconds| seconds > 0)?,
                changes: changes.parse().ok()?,
            }),
            _ => None,
        };
        let points: Option<_> = Vec::from_iter(text.split_whitespace()).chunks(2).map(parse_point).collect();
        points.ok_or_else(|| "Invalid save parameters".to_owned())
    }

    fn parse_args(&self, args: &[String], previous_points: Option<&Vec<SavePoint>>) -> Result<Vec<SavePoint>, String> {
        let points = self.parse(&args.join(" "))?;
        Ok(previous_points.filter(|_| !points.is_empty()).into_iter().flatten().chain(&points).copied().collect())
    }

    fn format_text(&self, value: &Vec<SavePoint>) -> String {
        Vec::from_iter(value.iter().map(|point| format!("{} {}", point.seconds, point.changes))).join(" ")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        "pairs of seconds and changes".to_owned()
    }
}

/// The options of SHUTDOWN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShutdownOptions {
    /// `Some(true)` for SAVE, `Some(false)` for NOSAVE, or `None` to save if save points are configured.
    pub save: Option<bool>,
    /// Do not wait for replicas.
    pub now: bool,
    /// Exit even if saving fails.
    pub force: bool,
    /// Do not exit while the node is a primary that owns cluster slots, unless `force` is set.
    pub safe: bool,
    /// In cluster mode, ask a replica to take over this node's slots.
    pub failover: bool,
}

impl ShutdownOptions {
    /// Sets `option`, ignoring case. Returns false if it is unknown or conflicts with an option that is already set.
    pub fn try_add_option(&mut self, option: &[u8]) -> bool {
        match option.to_ascii_lowercase().as_slice() {
            b"save" if self.save != Some(false) => self.save = Some(true),
            b"nosave" if self.save != Some(true) => self.save = Some(false),
            b"now" => self.now = true,
            b"force" => self.force = true,
            b"safe" => self.safe = true,
            b"failover" => self.failover = true,
            _ => return false,
        }
        true
    }
}

const SHUTDOWN_OPTION_NAMES: [&str; 7] = ["default", "save", "nosave", "now", "force", "safe", "failover"];

/// The codec for `shutdown-on-sigterm` and `shutdown-on-sigint`: `default`, or options of SHUTDOWN.
pub(super) struct ShutdownOptionsCodec;

impl TextCodec<ShutdownOptions> for ShutdownOptionsCodec {
    fn parse(&self, text: &str) -> Result<ShutdownOptions, String> {
        let mut options = ShutdownOptions::default();
        let is_valid = text
            .split(' ')
            .all(|option| option.eq_ignore_ascii_case("default") || options.try_add_option(option.as_bytes()));
        let build_error = || format!("argument(s) must be one of the following: {}", SHUTDOWN_OPTION_NAMES.join(", "));
        is_valid.then_some(options).ok_or_else(build_error)
    }

    fn parse_args(&self, args: &[String], _previous: Option<&ShutdownOptions>) -> Result<ShutdownOptions, String> {
        self.parse(&args.join(" "))
    }

    fn format_text(&self, value: &ShutdownOptions) -> String {
        let save = value.save.map(|save| if save { "save" } else { "nosave" });
        let flags = [(value.now, "now"), (value.force, "force"), (value.safe, "safe"), (value.failover, "failover")];
        let flag_names = flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name));
        let args = Vec::from_iter(save.into_iter().chain(flag_names));
        if args.is_empty() { "default".to_owned() } else { args.join(" ") }
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::from_names(SHUTDOWN_OPTION_NAMES, true)
    }

    fn document_syntax(&self) -> String {
        "`default`, or any of `save`, `nosave`, `now`, `force`, `safe`, `failover`".to_owned()
    }
}
