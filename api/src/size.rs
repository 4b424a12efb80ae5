//! Sizes in bytes, as people type them.

/// Why some text is not a size.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSize {
    #[error("a bare number is ambiguous: add a unit, as in {0}M or {0}G")]
    NoUnit(String),
    #[error("not a size: write it like 512M, 4G or 1.5T")]
    Malformed,
    #[error("the size is more than any machine has: check its unit")]
    TooLarge,
}

/// Parses a size. Every unit is a power of 1024, as in Slurm, so `4G`, `4gb` and `4 GiB` are the same.
pub fn parse(text: &str) -> Result<u64, BadSize> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let number: f64 = number.parse().map_err(|_| BadSize::Malformed)?;
    let power = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" if number > 0.0 => return Err(BadSize::NoUnit(text.into())),
        "" | "b" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        "p" | "pb" | "pi" | "pib" => 5,
        _ => return Err(BadSize::Malformed),
    };
    let bytes = (number * 1024f64.powi(power)).ceil();
    // TOML and SQLite hold signed numbers.
    if bytes >= i64::MAX as f64 {
        return Err(BadSize::TooLarge);
    }
    Ok(bytes as u64)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["4G", "4gb", "4 GiB", " 4096m "] {
            assert_eq!(parse(text), Ok(4 << 30), "{text}");
        }
        assert_eq!(["1.5g", "100B", "0"].map(parse), [Ok(3 << 29), Ok(100), Ok(0)]);
    }

    #[test]
    fn ambiguous_and_malformed_sizes_are_refused() {
        assert!(parse("4").unwrap_err().to_string().contains("4G"));
        for text in ["", "G", "-1G", "1,5G", "1.2.3G", "4 gigs", "1e3M", "99999999P"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
