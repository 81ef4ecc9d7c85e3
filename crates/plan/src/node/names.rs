//! Normalizes the names that people and drivers give GPUs: PCI addresses, and model names.

/// Rewrites a PCI address such as `00000000:3B:00.0` or `3b:00.0` in the form that sysfs uses.
/// Returns `None` if `text` is not a PCI address.
pub fn pci_address(text: &str) -> Option<String> {
    let (rest, function) = text.split_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let domain = hex_up_to(domain, u32::MAX)?;
    let bus = hex_up_to(bus, 0xff)?;
    let slot = hex_up_to(slot, 0x1f)?;
    let function = hex_up_to(function, 7)?;
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function}"))
}

fn hex_up_to(digits: &str, most: u32) -> Option<u32> {
    let number = u32::from_str_radix(digits, 16).ok()?;
    if number > most || digits.starts_with('+') { None } else { Some(number) }
}

/// Returns the short type that sites use for a model of GPU, such as `v100` for `Tesla
/// V100-SXM2-16GB`.
pub fn type_of_model(model: &str) -> Option<String> {
    const EDITIONS: [&str; 5] = ["ti", "super", "ada", "xt", "xtx"];
    // The PCI database names the chip first, and the product in brackets after it, as in `GV100GL
    // [Tesla V100 SXM2 16GB]`.
    let product = model.rsplit('[').next()?.to_ascii_lowercase();
    let words = product.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    // A GPU's model name can list several products, as in `Pro VII/Instinct MI50`. The type starts
    // after the last brand that comes before the model number.
    let number = words.iter().position(|word| has_digit(word)).unwrap_or(0);
    let start = (0..number).rfind(|&index| is_brand(&words, index)).unwrap_or(0);

    let mut kind = String::new();
    let mut has_number = false;
    for index in (start..words.len()).filter(|&index| !is_brand(&words, index)) {
        let word = words[index];
        if has_number && !EDITIONS.contains(&word) {
            break;
        }
        kind += word;
        has_number |= has_digit(word);
    }
    // In --gres, a type that had only digits would be read as a count of GPUs.
    if kind.contains(|c: char| c.is_ascii_alphabetic()) { Some(kind) } else { None }
}

fn has_digit(word: &str) -> bool {
    word.contains(|c: char| c.is_ascii_digit())
}

/// Whether the word at `index` of a GPU's model name is a vendor's or a product line's name. The
/// first word may be only the end of one, because ROCm SMI can cut a name's start, as in `deon
/// Instinct MI50`.
fn is_brand(words: &[&str], index: usize) -> bool {
    const BRANDS: [&str; 12] = [
        "nvidia", "tesla", "geforce", "quadro", "amd", "radeon", "instinct", "intel", "r", "data",
        "center", "gpu",
    ];
    let word = words[index];
    BRANDS.iter().any(|&brand| brand == word || (index == 0 && brand.ends_with(word)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn models_get_the_types_that_sites_use() {
        for (model, kind) in [
            ("Tesla V100-SXM2-16GB", "v100"),
            ("GV100GL [Tesla V100 SXM2 16GB]", "v100"),
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA GeForce GTX 1080 Ti", "gtx1080ti"),
            ("TITAN V", "titanv"),
            ("Quadro GP100", "gp100"),
            ("NVIDIA RTX 6000 Ada Generation", "rtx6000ada"),
            ("AMD INSTINCT MI200 (MCM) OAM LC MBA HPE C2", "mi200"),
            ("stinct MI100", "mi100"),
            ("deon RX 7900 XTX", "rx7900xtx"),
            ("Vega 20 [Radeon Pro VII/Radeon Instinct MI50 32GB]", "mi50"),
            ("Intel(R) Data Center GPU Max 1550", "max1550"),
        ] {
            assert_eq!(type_of_model(model).as_deref(), Some(kind), "{model}");
        }
        assert_eq!(type_of_model("NVIDIA"), None);
    }

    #[test]
    fn pci_addresses_are_read_in_every_tools_spelling() {
        for text in ["0000:3b:00.0", "00000000:3B:00.0", "3b:00.0"] {
            assert_eq!(pci_address(text).as_deref(), Some("0000:3b:00.0"));
        }
        for text in ["", "3b:00", "0:3b:20.0", "0:3b:00.8", "0:0:3b:00.0", "+3:00.0", "GPU-3b"] {
            assert_eq!(pci_address(text), None, "{text}");
        }
    }
}
