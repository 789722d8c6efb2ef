//! The config.toml format: flat keys with Redis's names.
//!
//! Values are converted to the equivalent redis.conf arguments, so `true` and `"yes"` are the same. An array is a list
//! of arguments, and an array of arrays is a repeated directive.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use toml::{Spanned, Value};
use toml_edit::{DocumentMut, Item, RawString};

use super::byte_codec::decode_utf8;
use super::declaration::Support;
use super::directive::{Directive, LoadError, SourceLocation};
use super::edit::{DirectiveLine, SettingEdit};
use super::module_directives::is_module_setting;
use super::registry::find_setting;

/// Passes each key in `bytes` to `apply_directive` as a directive, in file order.
pub(super) fn read_directives(
    path: &Path,
    bytes: &[u8],
    apply_directive: &mut dyn FnMut(Directive) -> Result<(), LoadError>,
) -> Result<(), LoadError> {
    let get_location = |offset| SourceLocation::from_byte_offset(path, bytes, offset);
    let text = str::from_utf8(bytes).map_err(|error| {
        get_location(error.valid_up_to()).build_error("not UTF-8, which TOML requires; save it as UTF-8")
    })?;
    // The error's `Display` output quotes the line, which may contain a password.
    let table: BTreeMap<Spanned<String>, Spanned<Value>> = toml::from_str(text).map_err(|error| {
        get_location(error.span().map_or(0, |span| span.start))
            .build_error(format!("not valid TOML: {}", error.message()))
    })?;
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (key, value) in entries {
        let (name, location) = (key.get_ref(), get_location(key.span().start));
        let source = text.get(value.span()).unwrap_or_default();
        let lines = convert_to_lines(name, value.get_ref(), source)
            .map_err(|reason| location.build_error(format!("'{}' {reason}", name.escape_debug())))?;
        for args in lines {
            let args = args.into_iter().map(String::into_bytes).collect();
            apply_directive(Directive { location: location.clone(), name: name.clone(), args })?;
        }
    }
    Ok(())
}

/// Returns the arguments of each redis.conf line that is equivalent to `value`. `source` is the TOML text of `value`.
fn convert_to_lines(name: &str, value: &Value, source: &str) -> Result<Vec<Vec<String>>, &'static str> {
    let is_free_text = find_setting(name)
        .is_some_and(|setting| matches!(&setting.support, Support::Implemented(field) if (field.is_free_text)()));
    match value {
        _ if is_free_text && !value.is_str() => Err("requires a string: put its value in quotes"),
        // Converted to decimal, the permissions 0o700 would become 448, which would then be parsed as octal.
        Value::Integer(_) if source.starts_with("0o") => Ok(vec![vec![source.to_owned()]]),
        Value::Array(items) if items.iter().any(Value::is_array) => items.iter().map(convert_to_args).collect(),
        _ => Ok(vec![convert_to_args(value)?]),
    }
}

fn convert_to_args(value: &Value) -> Result<Vec<String>, &'static str> {
    match value {
        Value::Array(items) if items.is_empty() => Ok(vec![String::new()]),
        Value::Array(items) => items.iter().map(convert_to_arg).collect(),
        _ => Ok(vec![convert_to_arg(value)?]),
    }
}

fn convert_to_arg(value: &Value) -> Result<String, &'static str> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(format!("{number:?}")),
        Value::Boolean(flag) => Ok(if *flag { "yes" } else { "no" }.to_owned()),
        Value::Table(_) => Err("is a table, but settings are flat: remove the [header] and write each as name = value"),
        Value::Array(_) | Value::Datetime(_) => Err("must be a string, a number, a boolean or an array of those"),
    }
}

/// Applies `edits` to `text`. Preserves the comments above a key and after its value.
pub(super) fn apply_edits(text: &[u8], edits: &[SettingEdit]) -> Result<Vec<u8>, String> {
    let format_parse_error = |error: toml_edit::TomlError| format!("not valid TOML: {}", error.message());
    let mut document: DocumentMut = decode_utf8(text)?.parse().map_err(format_parse_error)?;
    for edit in edits {
        let names = document.iter().map(|(name, _)| name.to_owned());
        let mut names = Vec::from_iter(names.filter(|name| edit.matches_name(name.as_bytes())));
        if edit.lines.is_empty() && (is_module_setting(edit.setting.name) || edit.setting.name == "replicaof") {
            names.iter().for_each(|name| remove_key(&mut document, name));
            continue;
        }
        let name = names.pop().unwrap_or_else(|| edit.setting.name.to_owned());
        let mut value: toml_edit::Value = format_toml_value(edit)?.parse().map_err(format_parse_error)?;
        if let Some(old_value) = document.get(&name).and_then(Item::as_value) {
            copy_comments(old_value, &mut value);
        }
        // Remove the aliases: they would accumulate with the new value, or keep an outdated one.
        names.iter().for_each(|name| _ = document.remove(name));
        if let Some((key, item)) = edit.must_be_last.then(|| document.remove_entry(&name)).flatten() {
            document.insert_formatted(&key, item);
        }
        document[&name] = Item::Value(value);
    }
    Ok(document.to_string().into())
}

/// Removes the key `name`, and moves the comments above it to the next key or the end of the document.
fn remove_key(document: &mut DocumentMut, name: &str) {
    let get_text = |text: Option<&RawString>| text.and_then(RawString::as_str).unwrap_or_default().to_owned();
    let next_name = document.iter().map(|(key, _)| key).skip_while(|&key| key != name).nth(1).map(str::to_owned);
    let Some((key, _)) = document.remove_entry(name) else { return };
    let comments = get_text(key.leaf_decor().prefix());
    if let Some(mut next_key) = next_name.and_then(|next_name| document.key_mut(&next_name)) {
        let prefix = comments + &get_text(next_key.leaf_decor().prefix());
        return next_key.leaf_decor_mut().set_prefix(prefix);
    }
    let trailing_text = comments + &get_text(Some(document.trailing()));
    document.set_trailing(trailing_text);
}

/// Copies the comments of `old_value` to `new_value`. In a list of users, comments are matched by user name.
fn copy_comments(old_value: &toml_edit::Value, new_value: &mut toml_edit::Value) {
    fn get_first_arg(value: &toml_edit::Value) -> Option<&str> {
        value.as_array().map_or(Some(value), |args| args.get(0))?.as_str()?.split(' ').next()
    }
    *new_value.decor_mut() = old_value.decor().clone();
    if let (Some(old_array), Some(new_array)) = (old_value.as_array(), new_value.as_array_mut()) {
        let decor_by_first_arg =
            HashMap::<_, _>::from_iter(old_array.iter().map(|item| (get_first_arg(item), item.decor())));
        for item in new_array.iter_mut() {
            let name = get_first_arg(item).map(str::to_owned);
            decor_by_first_arg.get(&name.as_deref()).into_iter().for_each(|&decor| *item.decor_mut() = decor.clone());
        }
        if old_array.trailing().as_str().is_some_and(|text| text.contains('#')) {
            new_array.set_trailing(old_array.trailing().clone());
        }
    }
}

/// Returns the new value of `edit` as TOML text.
fn format_toml_value(edit: &SettingEdit) -> Result<String, String> {
    let decode_line = |line: &DirectiveLine| line.args.iter().map(|arg| String::from_utf8(arg.clone()).ok()).collect();
    let lines: Option<Vec<Vec<String>>> = edit.lines.iter().map(decode_line).collect();
    let lines = lines.ok_or_else(|| format!("'{}' is not UTF-8, which TOML requires", edit.setting.name))?;
    let format_array =
        |args: &Vec<String>| format!("[{}]", Vec::from_iter(args.iter().map(|arg| quote_string(arg))).join(", "));
    let is_number = |arg: &str| arg.parse().is_ok_and(|number: i64| number.to_string() == arg);
    Ok(match lines.as_slice() {
        users if edit.is_user_list() => {
            format!(
                "[{}\n]",
                String::from_iter(users.iter().map(|args| format!("\n    {},", quote_string(&args.join(" ")))))
            )
        }
        [args] => match args.as_slice() {
            [arg] if edit.is_free_text() => quote_string(arg),
            [arg] if is_number(arg) => arg.clone(),
            [arg] if arg == "yes" || arg == "no" => (arg == "yes").to_string(),
            [arg] => quote_string(arg),
            _ => format_array(args),
        },
        lines => format!("[{}]", Vec::from_iter(lines.iter().map(format_array)).join(", ")),
    })
}

/// Returns `text` as a TOML string. Unlike `toml_edit`'s strings, it is always on one line, so converting the file's
/// line endings cannot change it.
fn quote_string(text: &str) -> String {
    let escape_char = |character: char| match character {
        '"' | '\\' => format!("\\{character}"),
        '\n' => "\\n".to_owned(),
        _ if character.is_control() => format!("\\u{:04X}", u32::from(character)),
        _ => character.to_string(),
    };
    format!("\"{}\"", String::from_iter(text.chars().map(escape_char)))
}
