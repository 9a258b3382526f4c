//! A recipe's tables and values. Each mistake is told with its line, and with what to write.

use std::fmt::Display;
use std::ops::RangeInclusive;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::TOP_KEYS;
use crate::{Error, shell};

/// What a Dockerfile or a flag calls some keys.
const SYNONYMS: [(&str, &str); 9] = [
    ("from", "image"),
    ("from", "copy"),
    ("entrypoint", "start"),
    ("name", "tag"),
    ("command", "run"),
    ("url", "http"),
    ("dest", "to"),
    ("source", "copy"),
    ("healthcheck", "ready"),
];

#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    pub name: &'a str,
    pub text: &'a str,
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    source: Text<'a>,
    pub key: &'a str,
    value: &'a DeValue<'a>,
    offset: usize,
}

/// In the order of their lines.
pub(super) struct Fields<'a>(pub Vec<Field<'a>>);

impl<'a> Text<'a> {
    pub fn parse(self) -> Result<DeTable<'a>, Error> {
        DeTable::parse(self.text).map(Spanned::into_inner).map_err(|error| {
            let (offset, message) = (error.span().map_or(0, |span| span.start), error.message());
            let line = self.line(offset);
            let advice = if line.contains(['“', '”', '‘', '’']) {
                "use straight quotes"
            } else if message.contains("duplicate") {
                "give each key once; a step starts with [[step]], in double brackets"
            } else if message.contains("escape") {
                "put text with backslashes in single quotes"
            } else if line.trim_start().starts_with('[') {
                "a table starts like [ready], and a step with [[step]]"
            } else {
                "write `key = \"text\"`, `key = 512` or `key = [\"a\", \"b\"]`, and close each quote and bracket"
            };
            self.mistake(offset, format_args!("{message}; {advice}"))
        })
    }

    pub fn fields(self, table: &'a DeTable<'a>) -> Fields<'a> {
        let mut fields = Vec::new();
        for (key, value) in table {
            fields.push(Field {
                source: self,
                key: key.get_ref(),
                value: value.get_ref(),
                offset: key.span().start,
            });
        }
        fields.sort_by_key(|field| field.offset);
        Fields(fields)
    }

    fn place(self, offset: usize) -> String {
        let breaks = self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        format!("{}, line {}", self.name, breaks + 1)
    }

    fn line(self, offset: usize) -> &'a str {
        let offset = self.text.floor_char_boundary(offset);
        let start = self.text[..offset].rfind('\n').map_or(0, |at| at + 1);
        self.text[start..].lines().next().unwrap_or_default()
    }

    fn mistake(self, offset: usize, what: impl Display) -> Error {
        let line: String = self.line(offset).trim().chars().take(120).collect();
        let message = format!("{}: {what}\n    {line}", self.place(offset));
        Error::invalid(crate::log::plain(message.trim_end().as_bytes()))
    }
}

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.0.iter().copied().find(|field| field.key == key)
    }

    pub fn only(self, known: &[&str]) -> Result<Self, Error> {
        let Some(field) = self.0.iter().find(|field| !known.contains(&field.key)) else {
            return Ok(self);
        };
        field.check_not_misplaced()?;
        let lower = field.key.to_lowercase();
        let synonym = SYNONYMS.iter().find(|(other, own)| *other == lower && known.contains(own));
        let advice = match synonym.map(|(_, own)| *own).or(nearest(&lower, known.iter().copied())) {
            Some(key) => format!("did you mean `{key}`?"),
            None => format!("use one of {}", known.join(", ")),
        };
        Err(field.mistake(format_args!("there is no key `{}` here; {advice}", field.key)))
    }

    /// The one of `keys` that is given, if any is.
    pub fn one_of(&self, keys: &[&str]) -> Result<Option<Field<'a>>, Error> {
        let mut given = self.0.iter().copied().filter(|field| keys.contains(&field.key));
        match (given.next(), given.next()) {
            (Some(first), Some(second)) => Err(second.mistake(format_args!(
                "`{}` cannot stand beside `{}`; keep one of them",
                second.key, first.key
            ))),
            (first, _) => Ok(first),
        }
    }
}

impl<'a> Field<'a> {
    pub fn place(self) -> String {
        self.source.place(self.offset)
    }

    pub fn mistake(self, what: impl Display) -> Error {
        self.source.mistake(self.offset, what)
    }

    /// Gives another check's error this line.
    pub fn check<T>(self, checked: Result<T, impl Display>) -> Result<T, Error> {
        checked.map_err(|error| self.mistake(error))
    }

    /// In TOML, all that follows a table's header belongs to that table.
    pub fn check_not_misplaced(self) -> Result<(), Error> {
        if !TOP_KEYS.contains(&self.key) {
            return Ok(());
        }
        let key = self.key;
        Err(self.mistake(format_args!(
            "`{key}` is a setting of the whole recipe; move it above the first [table]"
        )))
    }

    pub fn is_false(self) -> bool {
        self.value.as_bool() == Some(false)
    }

    pub fn text(self) -> Result<&'a str, Error> {
        self.value.as_str().ok_or_else(|| self.wrong("text", "\"...\""))
    }

    /// A number or a truth value counts as the text that spells it.
    pub fn scalar(self) -> Result<String, Error> {
        match self.value {
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.as_str().into()),
            DeValue::Boolean(truth) => Ok(truth.to_string()),
            _ => self.text().map(Into::into),
        }
    }

    pub fn number<T: TryFrom<u64> + PartialOrd + Display>(
        self,
        range: RangeInclusive<T>,
    ) -> Result<T, Error> {
        let number = self
            .value
            .as_integer()
            .and_then(|it| u64::from_str_radix(it.as_str(), it.radix()).ok());
        let number = number.and_then(|it| T::try_from(it).ok()).filter(|it| range.contains(it));
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        number.ok_or_else(|| self.wrong(&wanted, range.start()))
    }

    pub fn list(self) -> Result<Vec<String>, Error> {
        let texts = self.value.as_array().and_then(|items| {
            items.iter().map(|item| item.get_ref().as_str().map(Into::into)).collect()
        });
        texts.ok_or_else(|| self.wrong("a list of texts", "[\"a\", \"b\"]"))
    }

    /// Text is for the shell.
    pub fn command(self) -> Result<Vec<String>, Error> {
        let argv = self.text().map(|script| shell(script).into()).or_else(|_| self.list()).ok();
        let argv = argv.filter(|argv: &Vec<String>| !argv.is_empty());
        let argv =
            argv.ok_or_else(|| self.wrong("a command", "\"echo hi\"` or `[\"echo\", \"hi\"]"))?;
        self.check(crate::Exec::new(&argv).check()).map(|()| argv)
    }

    pub fn table(self) -> Result<Fields<'a>, Error> {
        let key = self.key;
        let wrong = || {
            self.mistake(format_args!(
                "`{key}` must be a table; write [{key}], and its keys below it"
            ))
        };
        Ok(self.source.fields(self.value.as_table().ok_or_else(wrong)?))
    }

    /// Each with its own header's line.
    pub fn tables(self) -> Result<Vec<Self>, Error> {
        let key = self.key;
        let items =
            self.value.as_array().filter(|all| all.iter().all(|it| it.get_ref().is_table()));
        let wrong = || {
            self.mistake(format_args!(
                "`{key}` must be a list of tables; start each with [[{key}]]"
            ))
        };
        let field = |item: &'a Spanned<DeValue<'a>>| Self {
            value: item.get_ref(),
            offset: item.span().start,
            ..self
        };
        Ok(items.ok_or_else(wrong)?.iter().map(field).collect())
    }

    fn wrong(self, wanted: &str, example: impl Display) -> Error {
        let key = self.key;
        self.mistake(format_args!("`{key}` must be {wanted}; write it like `{key} = {example}`"))
    }
}

pub(super) fn nearest<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.map(|name| (strsim::jaro_winkler(wrong, name), name));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}
