//! The two spellings of a PMI message.
//!
//! PMI-1 is a line: `cmd=get key=a\n`. PMI-2 is a length in six columns, and then
//! `cmd=kvs-get;key=a;`, with `;;` for a semicolon. The first byte tells which one it is.

/// Many times the longest key and value that clients are told they may send.
pub const MAX_MESSAGE_BYTES: usize = 16 << 10;

const LENGTH_COLUMNS: usize = 6;

/// In PMI-1 these come last, and may hold spaces.
const FREE_TEXT: [&[u8]; 3] = [b"value", b"message", b"error_msg"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub version: Version,
    fields: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Message {
    pub fn new(version: Version, command: &str) -> Self {
        Self { version, fields: Vec::new() }.with("cmd", command)
    }

    pub fn with(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.fields.push((key.into(), value.as_ref().into()));
        self
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.fields.iter().find(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.get(key)?).ok()
    }

    /// Takes the first message off `input`; `None` until all of it is there.
    pub fn take(input: &mut Vec<u8>) -> Result<Option<Self>, String> {
        let too_long = || format!("a message of more than {MAX_MESSAGE_BYTES} bytes");
        let (version, start, length) = match input.first() {
            None => return Ok(None),
            Some(b'0'..=b'9' | b' ') => {
                let Some(columns) = input.get(..LENGTH_COLUMNS) else { return Ok(None) };
                let length = str::from_utf8(columns).ok().and_then(|text| text.trim().parse().ok());
                (Version::Two, LENGTH_COLUMNS, length.ok_or("a message with no length")?)
            }
            Some(_) => {
                let line = input.iter().position(|&byte| byte == b'\n').unwrap_or(input.len());
                (Version::One, 0, line + 1)
            }
        };
        if length > MAX_MESSAGE_BYTES {
            return Err(too_long());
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

fn semicolon_fields(body: &[u8]) -> Vec<(Vec<u8>, Vec<u8>)> {
    let (mut fields, mut field) = (Vec::new(), Vec::new());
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

/// What comes before the first `separator`, and what comes after it.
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
                let (mut input, mut taken) = (Vec::new(), Vec::new());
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
