//! Codecs that convert between the text of a setting and its typed field. Error messages use Redis's wording, because
//! clients match on them.

use std::fmt::Display;

use super::value_domain::ValueDomain;

/// Parses and formats setting values of type `T` as UTF-8 text. `byte_codec.rs` has the codecs for arbitrary bytes.
pub(super) trait TextCodec<T> {
    /// Parses `text`. An error message must not include `text`.
    fn parse(&self, text: &str) -> Result<T, String>;

    /// Formats `value` as CONFIG GET does. `parse` must accept the result.
    fn format_text(&self, value: &T) -> String;

    /// Returns a Markdown description of the accepted values.
    fn document_syntax(&self) -> String;

    /// Returns the type and the valid values, for CONFIG INFO.
    fn get_domain(&self) -> ValueDomain {
        if self.is_free_text() { ValueDomain::String } else { ValueDomain::Special }
    }

    /// Parses the arguments of one directive. A list codec overrides this to accept several. A codec whose directives
    /// accumulate overrides it to use `_previous`, the value built by earlier directives.
    fn parse_args(&self, args: &[String], _previous: Option<&T>) -> Result<T, String> {
        self.parse(get_single_arg(args)?)
    }

    /// Parses the arguments of one directive or CONFIG SET as an update of `current`. `is_repeated` is true if an
    /// earlier directive set `current`. A codec that supports partial updates overrides this.
    fn parse_update(&self, args: &[String], current: &T, is_repeated: bool) -> Result<T, String> {
        self.parse_args(args, is_repeated.then_some(current))
    }

    /// Returns true if any text is valid. A TOML value must then be a string, since `false` or `1_000` would be
    /// converted to different text.
    fn is_free_text(&self) -> bool {
        false
    }
}

pub(super) fn get_single_arg<W>(args: &[W]) -> Result<&W, String> {
    match args {
        [arg] => Ok(arg),
        _ => Err(format!("wrong number of arguments: expected 1, got {}", args.len())),
    }
}

/// The codec for a boolean: `yes` or `no`.
pub(super) struct YesNo;

impl TextCodec<bool> for YesNo {
    fn parse(&self, text: &str) -> Result<bool, String> {
        match text.to_ascii_lowercase().as_str() {
            "yes" => Ok(true),
            "no" => Ok(false),
            _ => Err("argument must be 'yes' or 'no'".to_owned()),
        }
    }

    fn format_text(&self, value: &bool) -> String {
        if *value { "yes" } else { "no" }.to_owned()
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::Bool
    }

    fn document_syntax(&self) -> String {
        "`yes`, `no`".to_owned()
    }
}

/// The codec for an integer. The fields are the inclusive minimum and maximum.
pub(super) struct Integer(pub i64, pub i64);

impl Integer {
    fn check_range<T: TryFrom<i128>>(&self, number: i128) -> Result<T, String> {
        let Self(min, max) = *self;
        let is_in_range = (i128::from(min)..=i128::from(max)).contains(&number);
        let value = T::try_from(number).ok().filter(|_| is_in_range);
        value.ok_or_else(|| format!("argument must be between {min} and {max} inclusive"))
    }
}

impl<T: TryFrom<i128> + Display> TextCodec<T> for Integer {
    fn parse(&self, text: &str) -> Result<T, String> {
        // As in Redis, only the canonical form is valid: "+1" and "01" are not.
        let number = text.parse::<i64>().ok().filter(|number| number.to_string() == text);
        self.check_range(number.ok_or("argument couldn't be parsed into an integer")?.into())
    }

    fn format_text(&self, value: &T) -> String {
        value.to_string()
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::Numeric(self.0..=self.1)
    }

    fn document_syntax(&self) -> String {
        format!("{} to {}", self.0, self.1)
    }
}

/// The codec for a power of two in a range.
pub(super) struct PowerOfTwo(pub Integer);

impl TextCodec<usize> for PowerOfTwo {
    fn parse(&self, text: &str) -> Result<usize, String> {
        let number: usize = self.0.parse(text)?;
        if number.is_power_of_two() { Ok(number) } else { Err("argument must be a power of two".to_owned()) }
    }

    fn format_text(&self, value: &usize) -> String {
        value.to_string()
    }

    fn get_domain(&self) -> ValueDomain {
        TextCodec::<usize>::get_domain(&self.0)
    }

    fn document_syntax(&self) -> String {
        format!("a power of two from {}", TextCodec::<usize>::document_syntax(&self.0))
    }
}

/// The codec for an integer that must be in the range of field 0, and is then clamped to the minimum and maximum in
/// fields 1 and 2.
pub(super) struct ClampedInteger(pub Integer, pub i64, pub i64);

impl<T: TryFrom<i128> + Display> TextCodec<T> for ClampedInteger {
    fn parse(&self, text: &str) -> Result<T, String> {
        let number: i64 = self.0.parse(text)?;
        self.0.check_range(number.clamp(self.1, self.2).into())
    }

    fn format_text(&self, value: &T) -> String {
        value.to_string()
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::Numeric(self.0.0..=self.0.1)
    }

    fn document_syntax(&self) -> String {
        format!("{} to {}; others are clamped", self.1, self.2)
    }
}

/// The codec for a number of bytes with an optional unit. The field is the minimum, which is -1 if that
/// value disables a feature.
pub(super) struct MemorySize(pub i64);

/// Parses a number of bytes with an optional unit, such as `5mb`. As in Redis, an empty `text` is 0: configuration
/// templates produce it for an unset variable.
pub fn parse_memory(text: &str) -> Option<u64> {
    let text = if text.is_empty() { "0" } else { text };
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" => 1_000,
        "kb" => 1 << 10,
        "m" => 1_000_000,
        "mb" => 1 << 20,
        "g" => 1_000_000_000,
        "gb" => 1 << 30,
        _ => return None,
    };
    // Parsing the digits can fail only by overflow. Saturate, so that the range check reports the error.
    (!digits.is_empty()).then(|| digits.parse().unwrap_or(u64::MAX).saturating_mul(factor))
}

impl<T: TryFrom<i128> + Display> TextCodec<T> for MemorySize {
    fn parse(&self, text: &str) -> Result<T, String> {
        if self.0 < 0 && text.starts_with('-') {
            return Integer(self.0, i64::MAX).parse(text);
        }
        Integer(self.0, i64::MAX).check_range(parse_memory(text).ok_or("argument must be a memory value")?.into())
    }

    fn format_text(&self, value: &T) -> String {
        value.to_string()
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::Numeric(self.0..=i64::MAX)
    }

    fn document_syntax(&self) -> String {
        if self.0 < 0 { format!("a size, or {}", self.0) } else { format!("a size of at least {} bytes", self.0) }
    }
}

/// The codec for file permissions in octal.
pub(super) struct OctalPermissions;

impl TextCodec<u32> for OctalPermissions {
    fn parse(&self, text: &str) -> Result<u32, String> {
        let mode = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok().filter(|mode| *mode <= 0o777);
        mode.ok_or_else(|| "argument must be an octal number between 0 and 777 inclusive".to_owned())
    }

    fn format_text(&self, value: &u32) -> String {
        format!("{value:o}")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::Numeric(0..=0o777)
    }

    fn document_syntax(&self) -> String {
        "octal, 0 to 777".to_owned()
    }
}

/// The codec for arbitrary text, arbitrary bytes, or an optional path (empty means none).
pub(super) struct Text;

impl TextCodec<String> for Text {
    fn parse(&self, text: &str) -> Result<String, String> {
        Ok(text.to_owned())
    }

    fn format_text(&self, value: &String) -> String {
        value.clone()
    }

    fn document_syntax(&self) -> String {
        "text".to_owned()
    }

    fn is_free_text(&self) -> bool {
        true
    }
}

/// The codec for CPU numbers and ranges, with an optional step: `0-3,6`, `0-7:2`.
pub(super) struct CpuList;

impl CpuList {
    /// The number of CPUs in an affinity mask.
    const MAX_CPUS: usize = 1024;

    fn parse_range(text: &str) -> Option<impl Iterator<Item = usize>> {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last, step) = (first.parse().ok()?, last.parse().ok()?, step.parse().ok()?);
        (first <= last && last < Self::MAX_CPUS && step > 0).then(|| (first..=last).step_by(step))
    }
}

impl TextCodec<Vec<usize>> for CpuList {
    fn parse(&self, text: &str) -> Result<Vec<usize>, String> {
        let mut cpus = Vec::new();
        for range in text.split([',', ' ']).filter(|range| !range.is_empty()) {
            let range = Self::parse_range(range).filter(|_| cpus.len() < Self::MAX_CPUS);
            cpus.extend(range.ok_or_else(|| format!("argument must list CPUs below {}, as in 0-3,6", Self::MAX_CPUS))?);
        }
        Ok(cpus)
    }

    fn parse_args(&self, args: &[String], _previous: Option<&Vec<usize>>) -> Result<Vec<usize>, String> {
        self.parse(&args.join(","))
    }

    fn format_text(&self, value: &Vec<usize>) -> String {
        value.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        "CPUs, as in `0-3,6` or `0-7:2`".to_owned()
    }
}

/// The codec for percentiles, separated by spaces.
pub(super) struct Percentiles;

impl TextCodec<Vec<f64>> for Percentiles {
    fn parse(&self, text: &str) -> Result<Vec<f64>, String> {
        let parse_percentile = |arg: &str| match arg.parse() {
            Ok(number @ 0.0..=100.0) => Ok(number),
            Ok(_) => Err("latency-tracking-info-percentiles parameters should sit between [0.0,100.0]".to_owned()),
            Err(_) => Err("Invalid latency-tracking-info-percentiles parameters".to_owned()),
        };
        text.split_whitespace().map(parse_percentile).collect()
    }

    fn parse_args(&self, args: &[String], _previous: Option<&Vec<f64>>) -> Result<Vec<f64>, String> {
        self.parse(&args.join(" "))
    }

    fn format_text(&self, value: &Vec<f64>) -> String {
        value.iter().map(f64::to_string).collect::<Vec<_>>().join(" ")
    }

    fn get_domain(&self) -> ValueDomain {
        ValueDomain::List
    }

    fn document_syntax(&self) -> String {
        "numbers from 0 to 100".to_owned()
    }
}
