//! Parses and encodes the messages of PMI-1 and PMI-2.
//!
//! A PMI-1 message is one line, such as `cmd=get key=a\n`. A PMI-2 message is a length in six columns,
//! and then a body such as `cmd=kvs-get;key=a;`, in which `;;` stands for a semicolon. A message's
//! first byte tells its version, since only PMI-2 starts with a digit or a space.

/// The longest PMI message that is read. It is many times the longest key and value that clients
/// are told they may send.
pub const MAX_MESSAGE_BYTES: usize = 16 << 10;

const LENGTH_COLUMNS: usize = 6;

/// The PMI-1 fields whose values may have spaces. Such a field takes the rest of its line.
const FREE_TEXT: [&[u8]; 3] = [b"value", b"message", b"error_msg"];

/// The version of the PMI protocol that a message is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

/// A PMI request or reply: a list of keys and values, of which the first is normally `cmd`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub version: Version,
    fields: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Message {
    pub fn new(version: Version, command: &str) -> Self {
        Self { version, fields: Vec::new() }.with("cmd", command)
    }

    /// Returns the message in which a child process of the PMI server tells the server that it has
    /// failed.
    pub(crate) fn failure_report(error: &anyhow::Error) -> Self {
        Self::new(Version::Two, "failed").with("why", format!("{error:#}"))
    }

    /// Returns the message with one more field at its end.
    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.fields.push((key.into(), value.as_ref().into()));
        self
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.fields.iter().find(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    /// Returns the value of the field `key`, if the message has that field and its value is UTF-8.
    pub fn text(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.get(key)?).ok()
    }

    /// Removes the first message from `input`, and returns it. Returns `None` if `input` does not yet
    /// have a whole message. An error describes what the peer has sent instead of a message.
    pub fn take(input: &mut Vec<u8>) -> Result<Option<Self>, String> {
        let (version, start, length) = match input.first() {
            None => return Ok(None),
            Some(b'0'..=b'9' | b' ') => {
                let Some(columns) = input.get(..LENGTH_COLUMNS) else { return Ok(None) };
                let length = str::from_utf8(columns).ok().and_then(|text| text.trim().parse().ok());
                (Version::Two, LENGTH_COLUMNS, length.ok_or("a message with no length")?)
            }
            Some(_) => {
                // If the PMI-1 line has no newline yet, its length is taken to be one byte more
                // than has been read, so that the message counts as incomplete.
                let line = input.iter().position(|&byte| byte == b'\n').unwrap_or(input.len());
                (Version::One, 0, line + 1)
            }
        };
        if length > MAX_MESSAGE_BYTES {
            return Err(format!("a message of more than {MAX_MESSAGE_BYTES} bytes"));
        }
        let Some(body) = input.get(start..start + length) else { return Ok(None) };
        let fields = match version {
            Version::One => spaced_fields(&body[..length - 1]),
            Version::Two => semicolon_fields(body),
        };
        input.drain(..start + length);
        Ok(Some(Self { version, fields }))
    }

    pub fn encode(&self) -> Vec<u8> {
        let fields = self.fields.iter().map(|(key, value)| [&key[..], value].join(&b'='));
        match self.version {
            Version::One => [fields.collect::<Vec<_>>().join(&b' '), vec![b'\n']].concat(),
            Version::Two => {
                let mut body = Vec::new();
                for field in fields {
                    body.extend(
                        field.split(|&byte| byte == b';').collect::<Vec<_>>().join(&b";;"[..]),
                    );
                    body.push(b';');
                }
                [format!("{:<LENGTH_COLUMNS$}", body.len()).into_bytes(), body].concat()
            }
        }
    }
}

/// Splits the line of a PMI-1 message into its keys and values.
fn spaced_fields(mut line: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut fields = Vec::new();
    while !line.is_empty() {
        let (word, rest) = cut(line, b' ');
        let (key, value) = cut(word, b'=');
        if FREE_TEXT.contains(&key) && key.len() < word.len() {
            fields.push((key.into(), line[key.len() + 1..].into()));
            break;
        }
        fields.push((key.into(), value.into()));
        line = rest;
    }
    fields
}

/// Splits the body of a PMI-2 message into its keys and values.
fn semicolon_fields(body: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let mut fields = Vec::new();
    let mut field = Vec::new();
    let mut bytes = body.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte != b';' || bytes.next_if_eq(&b';').is_some() {
            field.push(byte);
        } else {
            let (key, value) = cut(&field, b'=');
            fields.push((key.into(), value.into()));
            field.clear();
        }
    }
    fields
}

/// Returns the bytes before the first `separator`, and the bytes after that separator.
fn cut(bytes: &[u8], separator: u8) -> (&[u8], &[u8]) {
    let mut parts = bytes.splitn(2, |&byte| byte == separator);
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_survives_any_split_into_reads() {
        for version in [Version::One, Version::Two] {
            for value in ["", "a=b", "; a;;b ;", "key=x value=y"] {
                let sent = Message::new(version, "put").with("key", "k").with("value", value);
                let mut input = Vec::new();
                let mut taken = Vec::new();
                for byte in sent.encode().repeat(2) {
                    input.push(byte);
                    taken.extend(Message::take(&mut input).unwrap());
                }
                assert_eq!(taken, [sent.clone(), sent]);
            }
        }
    }

    #[test]
    fn the_length_may_be_on_either_side_of_its_columns() {
        for text in ["13    cmd=finalize;", "    13cmd=finalize;"] {
            let message = Message::take(&mut text.into()).unwrap().unwrap();
            assert_eq!(message.text("cmd"), Some("finalize"));
        }
    }

    #[test]
    fn an_overlong_message_is_refused_before_it_ends() {
        assert!(Message::take(&mut b"999999".into()).is_err());
        assert!(Message::take(&mut vec![b'c'; MAX_MESSAGE_BYTES]).is_err());
    }
}
