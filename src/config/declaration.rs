//! The metadata of a setting, and the macro that generates code from the declarations in `settings.rs`.
//!
//! The type parameter `C` is always `Config`. It is a parameter because `settings.rs`, which generates `Config`,
//! depends on this module.

use super::byte_codec::ConfigArg;
use super::value_domain::ValueDomain;

/// The metadata of one setting of the configuration type `C`.
pub struct Declaration<C> {
    /// The name, in lower case.
    pub name: &'static str,
    /// Other names for the same setting.
    pub aliases: &'static [&'static str],
    /// True if CONFIG SET can change the setting.
    pub is_mutable: bool,
    /// True if the value must not be logged or printed.
    pub is_secret: bool,
    /// True if CONFIG SET requires `enable-protected-configs` to change the setting.
    pub is_protected: bool,
    /// The default, as it would be written in a redis.conf.
    pub default: &'static str,
    /// The description, in Markdown. Empty for an unsupported setting.
    #[cfg_attr(not(test), expect(dead_code, reason = "only the test that writes the manual reads it"))]
    pub doc: &'static str,
    /// True if CONFIG SET accepts the current value of this immutable setting. Tools that write every CONFIG GET value
    /// back with CONFIG SET skip only the settings that are immutable in Redis.
    pub(super) is_noop_set_allowed: bool,
    /// True if CONFIG GET returns the setting only for its exact name, not for a pattern.
    pub is_hidden: bool,
    /// True if the setting is valid only in files and flags, and is unknown to CONFIG GET and CONFIG SET.
    pub(super) is_file_only: bool,
    /// The number of arguments of an unsupported setting. For an implemented setting, the codec checks it.
    pub(super) arity: Arity,
    pub(super) support: Support<C>,
}

/// The settings of one feature.
pub(super) struct SettingGroup<C: 'static> {
    #[cfg_attr(not(test), expect(dead_code, reason = "only the test that writes the manual reads it"))]
    pub title: &'static str,
    pub settings: &'static [Declaration<C>],
}

/// The level of support for a setting.
pub(super) enum Support<C> {
    Implemented(FieldAccessors<C>),
    /// Accepted, stored and logged, but has no effect.
    Ignored,
    /// Rejected, unless the value is the default or one of the listed values.
    Rejected(&'static [&'static str]),
}

/// The functions that connect a setting to its field of `Config`.
pub(super) struct FieldAccessors<C> {
    /// Parses the arguments of a directive into the field. The `bool` is true if an earlier directive has already set
    /// this setting.
    pub parse_and_store: fn(&mut C, &[ConfigArg], bool) -> Result<(), String>,
    pub format_value: fn(&C) -> Vec<u8>,
    pub document_values: fn() -> String,
    pub get_domain: fn() -> ValueDomain,
    pub is_free_text: fn() -> bool,
}

pub(super) enum Arity {
    Single,
    Multiple,
}

impl<C> Declaration<C> {
    pub(super) const fn new(names: &'static [&'static str], default: &'static str, support: Support<C>) -> Self {
        Self {
            name: names[0],
            aliases: names.split_at(1).1,
            is_mutable: false,
            is_secret: false,
            is_protected: false,
            default,
            doc: "",
            is_noop_set_allowed: false,
            is_hidden: false,
            is_file_only: false,
            arity: Arity::Single,
            support,
        }
    }

    pub(super) const fn mutable(self) -> Self {
        Self { is_mutable: true, ..self }
    }

    pub(super) const fn secret(self) -> Self {
        Self { is_secret: true, ..self }
    }

    pub(super) const fn protected(self) -> Self {
        Self { is_protected: true, ..self }
    }

    pub(super) const fn allow_noop_set(self) -> Self {
        Self { is_noop_set_allowed: true, ..self }
    }

    pub(super) const fn hidden(self) -> Self {
        Self { is_hidden: true, ..self }
    }

    pub(super) const fn file_only(self) -> Self {
        Self { is_file_only: true, ..self }
    }

    pub(super) const fn variadic(self) -> Self {
        Self { arity: Arity::Multiple, ..self }
    }

    /// Returns the name, followed by the aliases.
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<C> {
        std::iter::once(self.name).chain(self.aliases.iter().copied())
    }

    /// Returns the type and the valid values. The value of an unsupported setting is not parsed.
    pub fn get_domain(&self) -> ValueDomain {
        match (&self.support, &self.arity) {
            (Support::Implemented(field), _) => (field.get_domain)(),
            (_, Arity::Single) => ValueDomain::String,
            (_, Arity::Multiple) => ValueDomain::List,
        }
    }

    /// Returns a Markdown description of the accepted values, or `None` if the setting is unsupported.
    pub fn document_values(&self) -> Option<String> {
        match &self.support {
            Support::Implemented(field) => Some((field.document_values)()),
            _ => None,
        }
    }
}

/// Declares `Config` and the list of its settings. `settings.rs` documents the syntax of an entry.
macro_rules! settings {
    ($($title:literal { $(
        $(#[doc = $doc:literal])+
        $($name:literal)|+ => $field:ident: $type:ty = $default:literal, $codec:expr $(, $property:ident)*;
    )+ })+) => {
        /// The value of every setting.
        #[derive(Clone, PartialEq)]
        pub struct Config {
            $($($(#[doc = $doc])+ pub $field: $type,)+)+
            /// The absolute path of the file that the settings were read from.
            pub file: Option<std::path::PathBuf>,
            /// The raw values of module settings, by lowercase name.
            pub module_settings: std::collections::BTreeMap<String, Vec<u8>>,
            /// The raw values of unsupported settings, and unsupported values of implemented settings, by name. Public
            /// only so that `..Config::default()` compiles.
            pub unsupported: std::collections::BTreeMap<&'static str, Vec<u8>>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($($field: ByteCodec::<$type>::parse_value(&$codec, $default.as_bytes())
                        .expect("a default must be a valid value"),)+)+
                    file: None,
                    module_settings: Default::default(),
                    unsupported: Default::default(),
                }
            }
        }

        pub(super) static GROUPS: &[SettingGroup<Config>] = &[$(SettingGroup {
            title: $title,
            settings: &[$(Declaration {
                doc: concat!($($doc),+).trim_ascii(),
                ..Declaration::<Config>::new(&[$($name),+], $default, Support::Implemented(FieldAccessors {
                    parse_and_store: |config, args, is_repeated| {
                        config.$field = ByteCodec::<$type>::parse_line(&$codec, args, &config.$field, is_repeated)?;
                        Ok(())
                    },
                    format_value: |config| ByteCodec::<$type>::format_value(&$codec, &config.$field),
                    document_values: || ByteCodec::<$type>::document_values(&$codec),
                    get_domain: || ByteCodec::<$type>::get_value_domain(&$codec),
                    is_free_text: || ByteCodec::<$type>::needs_toml_string(&$codec),
                }))$(.$property())*
            }),+],
        }),+];
    };
}
pub(super) use settings;
