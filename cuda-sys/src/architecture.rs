//! What each generation of cards can do, and which releases of NVIDIA's libraries support it.
//!
//! This is the only place that knows. Opening a card, choosing a copy of a library, choosing a
//! kernel and advising what to install all read it.

use std::ops::Range;

use crate::{Error, Result};

/// A major and a minor version.
pub(crate) type Version = (u32, u32);

/// The oldest releases that the bindings fit, and the end of a range that is still open.
const CUDA_12: Version = (12, 0);
const CUDNN_9: Version = (9, 0);
const OPEN: Version = (u32::MAX, 0);

/// One for each run of `sm_` numbers that are alike. A card newer than all is taken for the last.
#[rustfmt::skip]
static ARCHITECTURES: [Architecture; 12] = [
    //  from  name         shared KiB  bf16, TF32  NVRTC, cuBLASLt   cuDNN
    row(50,   "Maxwell",   48,         false,      CUDA_12..(13, 0), CUDNN_9..(9, 11)),
    row(60,   "Pascal",    48,         false,      CUDA_12..(13, 0), CUDNN_9..(9, 11)),
    row(70,   "Volta",     96,         false,      CUDA_12..(13, 0), CUDNN_9..(9, 11)),
    row(75,   "Turing",    64,         false,      CUDA_12..OPEN,    CUDNN_9..OPEN),
    row(80,   "Ampere",    163,        true,       CUDA_12..OPEN,    CUDNN_9..OPEN),
    row(86,   "Ampere",    99,         true,       CUDA_12..OPEN,    CUDNN_9..OPEN),
    row(87,   "Ampere",    163,        true,       CUDA_12..OPEN,    CUDNN_9..OPEN),
    row(89,   "Ada",       99,         true,       CUDA_12..OPEN,    CUDNN_9..OPEN),
    row(90,   "Hopper",    227,        true,       CUDA_12..OPEN,    CUDNN_9..OPEN),
    row(100,  "Blackwell", 227,        true,       (12, 8)..OPEN,    (9, 7)..OPEN),
    row(110,  "Blackwell", 227,        true,       (13, 0)..OPEN,    (9, 7)..OPEN),
    row(120,  "Blackwell", 99,         true,       (12, 8)..OPEN,    (9, 7)..OPEN),
];

/// What the cards of one generation can do.
#[derive(Debug)]
#[non_exhaustive]
pub struct Architecture {
    /// NVIDIA's name for it, such as `Hopper`.
    pub name: &'static str,
    /// The most shared memory that a block can be [allowed](crate::Function::allow_shared_bytes).
    pub shared_bytes: u32,
    /// Whether its tensor cores multiply `bf16` and TF32, for the libraries and through `mma.sync`.
    pub has_bf16_and_tf32: bool,
    first_arch: u32,
    cuda: Range<Version>,
    cudnn: Range<Version>,
}

const fn row(
    first_arch: u32,
    name: &'static str,
    shared_kib: u32,
    has_bf16_and_tf32: bool,
    cuda: Range<Version>,
    cudnn: Range<Version>,
) -> Architecture {
    let shared_bytes = shared_kib << 10;
    Architecture { name, shared_bytes, has_bf16_and_tf32, first_arch, cuda, cudnn }
}

impl Architecture {
    /// All of them, oldest first.
    #[doc(hidden)]
    pub fn all() -> &'static [Self] {
        &ARCHITECTURES
    }

    /// That of `sm_{arch}`. No driver for CUDA 12 shows a card older than the first.
    #[doc(hidden)]
    pub fn of(arch: u32) -> &'static Self {
        ARCHITECTURES.iter().rfind(|row| row.first_arch <= arch).unwrap_or(&ARCHITECTURES[0])
    }

    /// Whether it has `wgmma`, which is Hopper's alone.
    #[doc(hidden)]
    pub fn has_wgmma(&self) -> bool {
        self.first_arch == 90
    }

    /// Whether a kernel can start while the one before it runs. Graphs can say so from CUDA 12.3 on.
    pub(crate) fn starts_kernels_early(&self, driver: Version) -> bool {
        self.first_arch >= 90 && driver >= (12, 3)
    }

    /// Refuses a release of NVRTC or cuBLASLt that does not support these cards.
    pub(crate) fn require_cuda(&self, found: Version) -> Result<()> {
        self.require("CUDA", &self.cuda, found)
    }

    /// Refuses a release of cuDNN that does not. It would load, and then fail to convolve.
    pub(crate) fn require_cudnn(&self, found: Version) -> Result<()> {
        self.require("cuDNN", &self.cudnn, found)
    }

    fn require(&self, product: &str, releases: &Range<Version>, found: Version) -> Result<()> {
        if releases.contains(&found) {
            return Ok(());
        }
        let needed = match found < releases.start {
            true => format!("{} or later", dotted(releases.start)),
            false => format!("older than {}", dotted(releases.end)),
        };
        let (cards, found) = (self.name, dotted(found));
        Err(Error::Unsupported(format!("{cards} cards need {product} {needed}, not {found}")))
    }
}

/// What to give `pip install` for each library, quoted for a shell.
#[doc(hidden)]
#[derive(Debug)]
pub struct Packages {
    pub nvrtc: String,
    pub cublaslt: String,
    pub cudnn: String,
    pub nccl: String,
}

impl Packages {
    /// The newest that suit both the cards and a driver for CUDA `driver`.
    pub(crate) fn new(cards: &Architecture, driver: Version) -> Self {
        if driver.0 >= 13 && cards.cuda.end > (13, 0) {
            return Self {
                nvrtc: "nvidia-cuda-nvrtc".into(),
                cublaslt: "nvidia-cublas".into(),
                cudnn: "nvidia-cudnn-cu13".into(),
                nccl: "nvidia-nccl-cu13".into(),
            };
        }
        // The name of a package for CUDA 12 already rules out all later major versions.
        let bounded = |name: &str, releases: &Range<Version>, oldest: Version| match releases {
            Range { start, .. } if *start > oldest => format!("'{name}>={}'", dotted(*start)),
            Range { end, .. } if end.0 == oldest.0 => format!("'{name}<{}'", dotted(*end)),
            _ => name.to_owned(),
        };
        Self {
            nvrtc: bounded("nvidia-cuda-nvrtc-cu12", &cards.cuda, CUDA_12),
            cublaslt: bounded("nvidia-cublas-cu12", &cards.cuda, CUDA_12),
            cudnn: bounded("nvidia-cudnn-cu12", &cards.cudnn, CUDNN_9),
            nccl: "nvidia-nccl-cu12".into(),
        }
    }
}

fn dotted((major, minor): Version) -> String {
    format!("{major}.{minor}")
}
