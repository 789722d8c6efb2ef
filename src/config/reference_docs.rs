//! Generates the reference section of docs/configuration.md from the declarations, and tests that it is up to date.

use std::fs;

use super::declaration::{SettingGroup, Support};
use super::settings::{self, Setting};
use super::unsupported;

const DOCS_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/configuration.md");
const MARKER: &str =
    "<!-- Everything below is generated from src/config by `UPDATE_DOCS=1 cargo test --lib config::`. -->\n";

#[test]
fn configuration_docs_are_up_to_date() {
    let document = fs::read_to_string(DOCS_PATH).unwrap();
    let (handwritten_text, generated_text) =
        document.split_once(MARKER).expect("docs/configuration.md must contain MARKER");
    let expected_text = render_implemented_settings() + &render_rejected_settings() + &render_ignored_settings();
    if std::env::var_os("UPDATE_DOCS").is_some_and(|value| value == "1") {
        fs::write(DOCS_PATH, format!("{handwritten_text}{MARKER}{expected_text}")).unwrap();
    } else {
        assert!(
            generated_text == expected_text,
            "docs/configuration.md is stale: run UPDATE_DOCS=1 cargo test --lib config::"
        );
    }
}

fn render_implemented_settings() -> String {
    let mut text =
        "\n## Settings\n\nCONFIG SET can change a protected setting only if `enable-protected-configs` allows it.\n"
            .to_owned();
    for group in settings::GROUPS {
        text += &format!("\n### {}\n\n| Name | Default | Values | CONFIG SET | Description |\n", group.title);
        text += "|---|---|---|---|---|\n";
        for setting in group.settings {
            let mutability = match (setting.is_mutable, setting.is_protected) {
                (false, _) => "no",
                (true, false) => "yes",
                (true, true) => "protected",
            };
            let values = setting.document_values().unwrap();
            let cells =
                [&render_names(setting), &render_inline_code(setting.default), &values, mutability, setting.doc];
            text += &format!("| {} |\n", cells.join(" | "));
        }
    }
    text
}

fn render_rejected_settings() -> String {
    let mut text = "\n## Rejected settings\n\n\
        ternkv does not implement these features, and ignoring them could lose data or weaken security. Any value not\n\
        listed below fails startup or CONFIG SET. The final value applies, so a flag can override a file.\n\n\
        | Name | Accepted values |\n|---|---|\n"
        .to_owned();
    for setting in unsupported::GROUPS.iter().flat_map(|group| group.settings) {
        if let Support::Rejected(allowed_values) = setting.support {
            let values: Vec<_> =
                [setting.default].iter().chain(allowed_values).map(|value| render_inline_code(value)).collect();
            text += &format!("| {} | {} |\n", render_names(setting), values.join(", "));
        }
    }
    text
}

fn render_ignored_settings() -> String {
    let mut text = "\n## Settings with no effect\n\n\
        These Redis 8.12 and Valkey 9.2 settings are accepted and logged, and their values are not validated.\n\
        CONFIG GET returns the configured value, or the Redis or Valkey default.\n\n\
        | Feature | Names |\n|---|---|\n"
        .to_owned();
    for SettingGroup { title, settings } in unsupported::GROUPS {
        let ignored_settings = settings.iter().filter(|setting| matches!(setting.support, Support::Ignored));
        let ignored_names = Vec::from_iter(ignored_settings.map(render_names));
        if !ignored_names.is_empty() {
            text += &format!("| {title} | {} |\n", ignored_names.join(", "));
        }
    }
    text += "\nThese Valkey values are replaced, with a logged warning.\n\n| Name | Value | Used |\n|---|---|---|\n";
    for (name, value, substitute) in unsupported::SUBSTITUTES {
        text += &format!("| `{name}` | `{value}` | `{substitute}` |\n");
    }
    text
}

fn render_names(setting: &Setting) -> String {
    setting.names().map(render_inline_code).collect::<Vec<_>>().join(" or ")
}

fn render_inline_code(text: &str) -> String {
    if text.is_empty() { "`\"\"`".to_owned() } else { format!("`{text}`") }
}
