//! The names that people and drivers give GPUs: PCI addresses and types.

/// `text` as sysfs would write it, if it is a PCI address: `00000000:3B:00.0` or `3b:00.0`.
pub fn pci_address(text: &str) -> Option<String> {
    let hex = |digits: &str, most: u32| {
        let number = u32::from_str_radix(digits, 16).ok()?;
        (number <= most && !digits.starts_with('+')).then_some(number)
    };
    let (rest, function) = text.split_once('.')?;
    let (rest, slot) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
    let (domain, bus) = (hex(domain, u32::MAX)?, hex(bus, 0xff)?);
    Some(format!("{domain:04x}:{bus:02x}:{:02x}.{}", hex(slot, 0x1f)?, hex(function, 7)?))
}

/// The short name that sites give a model: `v100` for `Tesla V100-SXM2-16GB`.
pub fn type_of_model(model: &str) -> Option<String> {
    const BRANDS: [&str; 12] = [
        "nvidia", "tesla", "geforce", "quadro", "amd", "radeon", "instinct", "intel", "r", "data",
        "center", "gpu",
    ];
    const EDITIONS: [&str; 5] = ["ti", "super", "ada", "xt", "xtx"];
    // The PCI database puts the chip first: `GV100GL [Tesla V100 SXM2 16GB]`.
    let product = model.rsplit('[').next()?.to_ascii_lowercase();
    let words = product.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    // ROCm SMI can cut a name's start: `deon Instinct MI50`.
    let is_brand = |(place, word): &(usize, &str)| {
        BRANDS.iter().any(|brand| brand == word || *place == 0 && brand.ends_with(word))
    };
    // What comes before the number's own brand is another product's: `Pro VII/Instinct MI50`.
    let numbered = words.iter().position(|word| word.contains(|c: char| c.is_ascii_digit()));
    let words = words.into_iter().enumerate();
    let brand = words.clone().take(numbered.unwrap_or(0)).rfind(is_brand);
    let words = words.skip(brand.map_or(0, |(place, _)| place)).filter(|word| !is_brand(word));
    let mut words = words.map(|(_, word)| word);
    let mut kind = String::new();
    for word in words.by_ref() {
        kind += word;
        if word.contains(|c: char| c.is_ascii_digit()) {
            break;
        }
    }
    kind.extend(words.take_while(|word| EDITIONS.contains(word)));
    // A type of digits alone would be read as a count.
    kind.contains(|c: char| c.is_ascii_alphabetic()).then_some(kind)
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
