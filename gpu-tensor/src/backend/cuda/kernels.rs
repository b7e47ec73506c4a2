//! Compiling kernels on first use, and finding them quickly after that.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use cuda_sys::nvrtc::Compiler;
use cuda_sys::{Context, Function, Module};
use indexmap::{Equivalent, IndexMap};
use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use super::arguments::IndexType;
use super::codegen::{Generated, Variant, c_type, size_check};
use super::disk_cache::DiskCache;
use crate::backend::program::Code;
use crate::base::{DType, Result};

/// Generated code must round as the ops would one by one, so it never fuses a multiply and an add.
pub(super) const GENERATED_OPTIONS: &[&str] = &["--std=c++17", "--fmad=false"];
pub(super) const WRITTEN_OPTIONS: &[&str] = &["--std=c++17"];

/// A kernel of `gpu-kernels`, with the types and constants that its family needs.
#[derive(Clone, Debug)]
pub(crate) struct Written {
    family: &'static str,
    pub(super) entry: &'static str,
    dtype: DType,
    index: IndexType,
    constants: SmallVec<[(&'static str, usize); 4]>,
    /// Generated source that the family calls.
    functions: &'static str,
    shared_bytes: u32,
    is_cooperative: bool,
    /// Whether it uses instructions that later architectures lack.
    pub(super) is_exclusive: bool,
}

impl Written {
    /// `dtype` is the family's `T`.
    pub fn new(family: &'static str, entry: &'static str, dtype: DType) -> Self {
        let (index, constants) = (IndexType::U64, SmallVec::new());
        Self {
            family,
            entry,
            dtype,
            index,
            constants,
            functions: "",
            shared_bytes: 0,
            is_cooperative: false,
            is_exclusive: false,
        }
    }

    pub fn index(self, index: IndexType) -> Self {
        Self { index, ..self }
    }

    pub fn constant(mut self, name: &'static str, value: usize) -> Self {
        self.constants.push((name, value));
        self
    }

    /// Defines what the family only declares, as a [`device_function`](super::device_function) does.
    pub fn calling(self, functions: &'static str) -> Self {
        Self { functions, ..self }
    }

    /// Its blocks wait for one another, so they must all run at once.
    pub fn cooperative(self) -> Self {
        Self { is_cooperative: true, ..self }
    }

    /// The dynamic shared memory of its launches, if that may be over the usual 48 KiB. It must
    /// follow from the constants.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Compiles it for Hopper alone. That must follow from the constants.
    pub fn exclusive(self, is_exclusive: bool) -> Self {
        Self { is_exclusive, ..self }
    }

    pub(super) fn options(&self) -> Vec<&'static str> {
        WRITTEN_OPTIONS
            .iter()
            .copied()
            .chain(self.is_exclusive.then_some("--gpu-architecture=sm_90a"))
            .collect()
    }

    pub(super) fn index_type(&self) -> IndexType {
        self.index
    }

    fn key(&self) -> impl Hash + Eq {
        (
            [self.family, self.functions].map(str::as_ptr),
            self.entry,
            self.dtype,
            self.index,
            &self.constants,
        )
    }

    /// Its whole source, if its `Arguments` are `A`.
    pub(super) fn source<A>(&self) -> String {
        let (dtype, index) = (c_type(self.dtype), self.index.name());
        let constant = |(name, value): &(&str, usize)| format!("constexpr int {name} = {value};\n");
        let constants: String = self.constants.iter().map(constant).collect();
        let types = format!("typedef {dtype} T;\ntypedef {index} Index;\n");
        [gpu_kernels::PRELUDE, &types, &constants, self.family, self.functions, &size_check::<A>()]
            .concat()
    }
}

impl PartialEq for Written {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Written {}

impl Hash for Written {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.key().hash(hasher);
    }
}

/// Looks up a pair without copying its parts.
#[derive(Hash)]
struct Borrowed<'a, A: ?Sized, B: ?Sized>(&'a A, &'a B);

impl<A: PartialEq<X> + ?Sized, B: PartialEq<Y> + ?Sized, X, Y> Equivalent<(X, Y)>
    for Borrowed<'_, A, B>
{
    fn equivalent(&self, (first, second): &(X, Y)) -> bool {
        self.0 == first && self.1 == second
    }
}

type Cache<K> = IndexMap<K, Function, FxBuildHasher>;

pub(crate) struct Kernels {
    loader: Loader,
    generated: Cache<(Code, Variant)>,
    written: Cache<Written>,
    /// By source and entry.
    custom: Cache<(String, String)>,
}

impl Kernels {
    pub fn new(context: &Context) -> Self {
        let loader = Loader { context: context.clone(), compiler: None, disk: DiskCache::locate() };
        let (generated, written, custom) = Default::default();
        Self { loader, generated, written, custom }
    }

    pub fn load_compiler(&mut self) -> Result<()> {
        self.loader.compiler().map(drop)
    }

    pub fn loaded(&self) -> u64 {
        (self.generated.len() + self.written.len() + self.custom.len()) as u64
    }

    pub(super) fn generated(&mut self, code: &Code, variant: Variant) -> Result<&Function> {
        find_or_load(&mut self.generated, &Borrowed(code, &variant), || {
            let kernel = Generated { code, variant: &variant };
            let function =
                self.loader.load(&kernel.to_string(), kernel.entry(), GENERATED_OPTIONS)?;
            Ok(((code.clone(), variant.clone()), function.early()))
        })
    }

    pub(super) fn written<A>(&mut self, kernel: Written) -> Result<&Function> {
        find_or_load(&mut self.written, &kernel, || {
            let function =
                self.loader.load(&kernel.source::<A>(), kernel.entry, &kernel.options())?;
            if kernel.shared_bytes > 0 {
                function.allow_shared_bytes(kernel.shared_bytes)?;
            }
            let function = if kernel.is_cooperative { function.cooperative() } else { function };
            Ok((kernel.clone(), function.early()))
        })
    }

    /// A user's kernel has no `KERNEL` to make it wait, so it is never started early.
    pub fn custom(&mut self, source: &str, entry: &str) -> Result<&Function> {
        find_or_load(&mut self.custom, &Borrowed(source, entry), || {
            Ok(((source.into(), entry.into()), self.loader.load(source, entry, WRITTEN_OPTIONS)?))
        })
    }
}

fn find_or_load<'a, K: Hash + Eq>(
    cache: &'a mut Cache<K>,
    key: &(impl Hash + Equivalent<K>),
    load: impl FnOnce() -> Result<(K, Function)>,
) -> Result<&'a Function> {
    let index = match cache.get_index_of(key) {
        Some(index) => index,
        None => load().map(|(key, function)| cache.insert_full(key, function).0)?,
    };
    Ok(&cache[index])
}

/// The option that makes kernels take the paths of `sm_{arch}`, whatever they are compiled for.
pub(super) fn acting_as(arch: u32) -> String {
    format!("-DKERNEL_ARCH={arch}0")
}

struct Loader {
    context: Context,
    /// With the architecture that it compiles for.
    compiler: Option<Arc<(Compiler, u32)>>,
    disk: DiskCache,
}

impl Loader {
    fn compiler(&mut self) -> Result<Arc<(Compiler, u32)>> {
        if let Some(compiler) = &self.compiler {
            return Ok(Arc::clone(compiler));
        }
        Ok(Arc::clone(self.compiler.insert(Arc::new(Compiler::load_for_card(&self.context)?))))
    }

    fn load(&mut self, source: &str, entry: &str, options: &[&str]) -> Result<Function> {
        let (compiler, arch) = &*self.compiler()?;
        let acting = self.context.acts_as().map(acting_as);
        let options: Vec<_> = options.iter().copied().chain(acting.as_deref()).collect();
        let key = format!("// sm_{arch}, NVRTC {:?}, {options:?}\n{source}", compiler.version());
        let cubin = self.disk.get_or_insert(&key, || compiler.compile(source, *arch, &options))?;
        Ok(Module::load(&self.context, &cubin)?.function(entry)?)
    }
}
