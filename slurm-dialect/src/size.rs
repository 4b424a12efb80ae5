//! Sizes of memory as Slurm writes them: a bare number is in MiB.

/// Slurm's unit of memory, in bytes.
pub const MEBIBYTE: u64 = 1 << 20;

/// Adds the unit that Slurm assumes to a size that has none. With a unit, gridlb's own notation is the same.
pub fn with_unit(text: &str) -> String {
    if text.ends_with(|last: char| last.is_ascii_digit()) { format!("{text}M") } else { text.into() }
}

/// The number for `--mem` and `SLURM_MEM_PER_NODE`, rounded up.
pub fn to_mebibytes(bytes: u64) -> u64 {
    bytes.div_ceil(MEBIBYTE)
}
