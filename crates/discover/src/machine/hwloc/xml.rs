//! One pass over an XML document, in memory that does not grow with it. No DTD is read.

use anyhow::{Context, Result, bail, ensure};
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Error, Reader, XmlVersion};
use steprun_plan::message::Refusal;

use crate::input::check_utf8;

/// Real exports are under 30 deep, with under 20 attributes and 20 KB in a tag.
const MAX_DEPTH: usize = 128;
const MAX_ATTRIBUTES: usize = 64;
const MAX_TAG_BYTES: usize = 64 << 10;

pub struct Element {
    pub name: String,
    attributes: Vec<(String, String)>,
}

impl Element {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.attributes.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// The `type` attribute.
    pub fn kind(&self) -> &str {
        self.get("type").unwrap_or_default()
    }

    fn of(tag: &BytesStart<'_>) -> Result<Self> {
        ensure!(tag.len() <= MAX_TAG_BYTES, "a tag is longer than {MAX_TAG_BYTES} bytes");
        check_utf8(tag).map_err(anyhow::Error::msg)?;
        let mut attributes = Vec::new();
        for attribute in tag.attributes() {
            let attribute = attribute?;
            let value = attribute.normalized_value(XmlVersion::Implicit1_0)?;
            attributes.push((attribute.key.0.to_owned(), value.into_owned()));
            ensure!(
                attributes.len() <= MAX_ATTRIBUTES,
                "a tag has over {MAX_ATTRIBUTES} attributes"
            );
        }
        Ok(Self { name: tag.name().0.to_owned(), attributes })
    }
}

pub enum Item<'a> {
    Enter(&'a Element),
    Text(&'a str),
}

/// Gives `visit` each element and text, with the elements that it is in, outermost first.
pub fn walk(text: &str, visit: impl FnMut(Item<'_>, &[Element]) -> Result<()>) -> Result<()> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    read_to_end(&mut reader, visit).with_context(|| {
        let read = text.bytes().take(reader.buffer_position() as usize);
        format!("line {}", 1 + read.filter(|&byte| byte == b'\n').count())
    })
}

fn read_to_end(
    reader: &mut Reader<&[u8]>,
    mut visit: impl FnMut(Item<'_>, &[Element]) -> Result<()>,
) -> Result<()> {
    let (mut open, mut has_root) = (Vec::new(), false);
    loop {
        match reader.read_event() {
            Ok(Event::Start(tag)) => {
                ensure!(open.len() < MAX_DEPTH, "elements are nested more than {MAX_DEPTH} deep");
                ensure!(!(has_root && open.is_empty()), "a second document starts here");
                let element = Element::of(&tag)?;
                visit(Item::Enter(&element), &open)?;
                open.push(element);
                has_root = true;
            }
            Ok(Event::End(_)) => drop(open.pop()),
            Ok(Event::Text(text)) => visit(Item::Text(&text), &open)?,
            Ok(Event::Eof) if has_root && open.is_empty() => return Ok(()),
            Ok(Event::Eof) => {
                bail!(Refusal::bad_node("the file is cut short").remedy("copy or export it again"))
            }
            Err(Error::Syntax(error)) => {
                let cause = format!("the file is cut short or damaged: {error}");
                bail!(Refusal::bad_node(cause).remedy("copy or export it again"))
            }
            Err(error) => bail!(error),
            Ok(_) => {}
        }
    }
}
