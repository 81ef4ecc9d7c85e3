//! Walks an XML document once with `quick-xml`, in memory that does not grow with the document. No
//! DTD is read.

use anyhow::{Context, Result, bail, ensure};
use quick_xml::events::{BytesStart, Event};
use quick_xml::{Error, Reader, XmlVersion};
use steprun_plan::message::Refusal;

use crate::input::check_utf8;

// These limits bound the memory that a hostile file can take. Real hwloc exports are nested less
// than 30 deep, and a tag has fewer than 20 attributes and 20 KB.
const MAX_DEPTH: usize = 128;
const MAX_ATTRIBUTES: usize = 64;
const MAX_TAG_BYTES: usize = 64 << 10;

/// An XML element's name and attributes, without its contents.
pub struct Element {
    pub name: String,
    attributes: Vec<(String, String)>,
}

impl Element {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.attributes.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    /// Returns the element's `type` attribute, which is the kind of an hwloc object.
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

/// A piece of an XML document: the start of an element, or the text between tags.
pub enum Item<'a> {
    Enter(&'a Element),
    Text(&'a str),
}

/// Calls `visit` with each element and each piece of text in the document, and with the elements
/// that contain it, outermost first. An error names the line.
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
    let mut open = Vec::new();
    let mut has_root = false;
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
