//! The makers of GPUs. The build script reads this too.

/// 1da3 is Habana Labs, which makes Intel's Gaudi.
pub const VENDORS: [(u16, &str); 4] =
    [(0x10de, "NVIDIA"), (0x1002, "AMD"), (0x8086, "Intel"), (0x1da3, "Intel")];
