//! Parses the `user` object of an allocation file, by which a manager that runs as root starts a
//! user's step.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use steprun_helper::{Identity, LIMITS};

const MAX_GROUPS: usize = 65_536;

/// The user for whom a manager has called steprun, with the flags, environment and directory that
/// the user asked for.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct User {
    pub identity: Identity,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<PathBuf>,
}

/// The `user` object as it is written in JSON, before its values have been checked.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with \"uid\" and \"gid\"")]
struct Written {
    uid: i64,
    gid: i64,
    #[serde(default, deserialize_with = "not_null")]
    groups: Option<Vec<i64>>,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    umask: Option<NumberOrName>,
    #[serde(default)]
    limits: BTreeMap<String, Limit>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a limit is a number, \"unlimited\", or [soft, hard]")]
enum Limit {
    Both(NumberOrName),
    SoftAndHard(NumberOrName, NumberOrName),
}

impl TryFrom<Written> for User {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { uid, gid, groups, args, env, cwd, umask, limits } = written;
        if groups.as_ref().is_some_and(|groups| groups.len() > MAX_GROUPS) {
            return Err(format!("user.groups: the limit is {MAX_GROUPS} groups"));
        }
        if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(format!("user.env: \"{name}\" cannot be a variable's name"));
        }
        if args.iter().chain(env.values()).chain(&cwd).any(|text| text.contains('\0')) {
            return Err("user.args, user.env and user.cwd cannot hold a NUL character".into());
        }
        if let Some(cwd) = cwd.as_ref().filter(|cwd| !cwd.starts_with('/')) {
            return Err(format!("user.cwd: \"{cwd}\" is not an absolute path"));
        }
        let identity = Identity {
            uid: id("uid", uid)?,
            gid: id("gid", gid)?,
            groups: groups.map(group_ids).transpose()?,
            umask: umask.map_or(Ok(0o022), octal_umask)?,
            limits: limits.into_iter().map(soft_and_hard).collect::<Result<_, _>>()?,
        };
        Ok(Self { identity, args, env, cwd: cwd.map(PathBuf::from) })
    }
}

/// Checks a uid or gid. 0 is root's. `u32::MAX` is -1 to `setresuid`, which then leaves the id
/// unchanged, so the tasks would stay root.
fn id(key: &str, written: i64) -> Result<u32, String> {
    match u32::try_from(written) {
        Ok(0) => Err(format!("user.{key}: 0 is root; name an unprivileged user and groups")),
        Ok(u32::MAX) | Err(_) => Err(format!("user.{key}: {written} is not an id")),
        Ok(id) => Ok(id),
    }
}

fn group_ids(written: Vec<i64>) -> Result<Vec<u32>, String> {
    written.into_iter().map(|gid| id("groups", gid)).collect()
}

/// Parses a umask. It must be a string, because JSON has no octal numbers and 22 is not 022.
fn octal_umask(written: NumberOrName) -> Result<u32, String> {
    let mask = match &written {
        NumberOrName::Name(digits) => u32::from_str_radix(digits, 8).ok(),
        NumberOrName::Number(_) => None,
    };
    match mask {
        Some(mask) if mask <= 0o777 => Ok(mask),
        _ => Err(format!("user.umask: write {written} as a string of octal digits: \"022\"")),
    }
}

fn soft_and_hard((name, limit): (String, Limit)) -> Result<(String, (u64, u64)), String> {
    if !LIMITS.map(|(name, _)| name).contains(&name.as_str()) {
        return Err(format!(
            "user.limits: \"{name}\" is not one of {}",
            LIMITS.map(|(name, _)| name).join(", ")
        ));
    }
    let (soft, hard) = match &limit {
        Limit::Both(both) => (both, both),
        Limit::SoftAndHard(soft, hard) => (soft, hard),
    };
    let soft = limit_amount(&name, soft)?;
    let hard = limit_amount(&name, hard)?;
    if soft > hard {
        return Err(format!("user.limits.{name}: the soft limit is above the hard one"));
    }
    Ok((name, (soft, hard)))
}

fn limit_amount(name: &str, written: &NumberOrName) -> Result<u64, String> {
    match written {
        NumberOrName::Number(amount) => Ok(*amount),
        NumberOrName::Name(word) if word == "unlimited" => Ok(u64::MAX),
        _ => Err(format!("user.limits.{name}: \"{written}\" is not a number or \"unlimited\"")),
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a string")]
enum NumberOrName {
    Number(u64),
    Name(String),
}

impl std::fmt::Display for NumberOrName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}

/// Deserializes a key that may be left out, but may not be `null`.
fn not_null<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    it: D,
) -> Result<Option<T>, D::Error> {
    T::deserialize(it).map(Some)
}

impl User {
    pub fn in_allocation(text: &str) -> serde_json::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct File {
            #[serde(default, deserialize_with = "not_null")]
            user: Option<User>,
        }
        serde_json::from_str(text).map(|file: File| file.user)
    }
}
