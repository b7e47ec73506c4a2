//! Has a C compiler check the bindings against the headers in `CUDA_HOME`.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::Path;

use cuda_sys::sys::{cublaslt, driver, nccl};

/// Counts of enumerators, which grow with every release. The wrappers use none of them.
const UNSTABLE: &[&str] = &[
    "CU_DEVICE_ATTRIBUTE_MAX",
    "CU_JIT_NUM_OPTIONS",
    "CUDNN_BEHAVIOR_NOTE_TYPE_COUNT",
    "ncclNumTypes",
    "ncclNumResults",
];

/// Structs that only the library allocates, or whose C type has no name.
const UNSIZED: &[&str] = &[
    "cublasLtMatmulDescOpaque_t",
    "cublasLtMatrixLayoutOpaque_t",
    "cublasLtMatmulPreferenceOpaque_t",
    "CUmemAllocationProp_st__bindgen_ty_1",
    "CUlaunchAttributeValue_union__bindgen_ty_1",
    "CUlaunchAttributeValue_union__bindgen_ty_2",
];

/// Pairs of a C expression and the value that Rust gives it.
type Facts = Vec<(String, usize)>;

macro_rules! layout {
    ($c:literal, $rust:ty $(, $($field:ident).+)*) => {
        vec![
            (format!("sizeof({})", $c), size_of::<$rust>()),
            (format!("_Alignof({})", $c), align_of::<$rust>()),
            $((
                format!("offsetof({}, {})", $c, stringify!($($field).+).trim_end_matches('_')),
                offset_of!($rust, $($field).+),
            ),)*
        ]
    };
}

#[test]
#[ignore = "needs the CUDA headers"]
fn driver_bindings_match_the_header() {
    let layouts = [
        layout!("CUdeviceptr", driver::CUdeviceptr),
        layout!("CUdevice", driver::CUdevice),
        layout!("CUmemGenericAllocationHandle", driver::CUmemGenericAllocationHandle),
        layout!("struct CUmemLocation_st", driver::CUmemLocation, type_, id),
        layout!("struct CUmemAccessDesc_st", driver::CUmemAccessDesc, location, flags),
        layout!(
            "struct CUmemAllocationProp_st",
            driver::CUmemAllocationProp,
            type_,
            requestedHandleTypes,
            location,
            win32HandleMetaData,
            allocFlags.compressionType,
            allocFlags.gpuDirectRDMACapable,
            allocFlags.usage,
            allocFlags.reserved
        ),
        layout!("struct CUaccessPolicyWindow_st", driver::CUaccessPolicyWindow),
        layout!("struct CUlaunchMemSyncDomainMap_st", driver::CUlaunchMemSyncDomainMap),
        layout!(
            "struct CUlaunchAttribute_st",
            driver::CUlaunchAttribute,
            id,
            value.cooperative,
            value.programmaticStreamSerializationAllowed
        ),
        layout!(
            "struct CUlaunchConfig_st",
            driver::CUlaunchConfig,
            gridDimX,
            blockDimX,
            sharedMemBytes,
            hStream,
            attrs,
            numAttrs
        ),
    ];
    probe("cuda.h", include_str!("../src/sys/driver.rs"), layouts.concat());
}

#[test]
#[ignore = "needs the CUDA headers"]
fn compiler_bindings_match_the_header() {
    probe("nvrtc.h", include_str!("../src/sys/nvrtc.rs"), Facts::new());
}

#[test]
#[ignore = "needs the CUDA headers"]
fn cublaslt_bindings_match_the_header() {
    let layouts = [
        layout!("cublasLtMatmulAlgo_t", cublaslt::cublasLtMatmulAlgo_t, data),
        layout!(
            "cublasLtMatmulHeuristicResult_t",
            cublaslt::cublasLtMatmulHeuristicResult_t,
            algo,
            workspaceSize,
            state,
            wavesCount,
            reserved
        ),
    ];
    probe("cublasLt.h", include_str!("../src/sys/cublaslt.rs"), layouts.concat());
}

#[test]
#[ignore = "needs the CUDA headers"]
fn cudnn_bindings_match_the_header() {
    probe("cudnn.h", include_str!("../src/sys/cudnn.rs"), Facts::new());
}

#[test]
#[ignore = "needs the CUDA headers"]
fn nccl_bindings_match_the_header() {
    let layout = layout!("ncclUniqueId", nccl::ncclUniqueId, internal);
    probe("nccl.h", include_str!("../src/sys/nccl.rs"), layout);
}

/// Compiles a static assertion for each layout, and for each constant and function in `bindings`.
fn probe(header: &str, bindings: &str, mut facts: Facts) {
    let bindings = bindings.split_whitespace().collect::<Vec<_>>().join(" ");
    for name in structs(&bindings).filter(|name| !UNSIZED.contains(name)) {
        assert!(facts.iter().any(|(c, _)| c.contains(name)), "{name} needs a layout! line");
    }
    let (constants, signatures) = (constants(&bindings), signatures(&bindings));
    assert!(!constants.is_empty() && !signatures.is_empty(), "the bindings were not understood");
    facts.extend(constants.into_iter().chain(signatures));

    let mut source = format!("#include <stddef.h>\n#include <stdint.h>\n#include <{header}>\n");
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("probe.c");
    std::fs::write(&file, source).unwrap();

    let home = std::env::var_os("CUDA_HOME").expect("CUDA_HOME must name a toolkit");
    let target = env!("CUDA_SYS_TARGET");
    let mut build = cc::Build::new();
    build.target(target).host(target).opt_level(0).debug(false).cargo_metadata(false);
    build.include(Path::new(&home).join("include"));
    build.define("__CUDA_BF16_TYPES_EXIST__", None);
    let mut compiler = build.get_compiler().to_command();
    let output = compiler.args(["-fsyntax-only", "-w"]).arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// What follows each `keyword`, up to the next semicolon.
fn items<'a>(bindings: &'a str, keyword: &'a str) -> impl Iterator<Item = &'a str> {
    bindings.split(keyword).skip(1).filter_map(|rest| rest.split(';').next())
}

/// The names of the structs that have fields.
fn structs(bindings: &str) -> impl Iterator<Item = &str> {
    items(bindings, "pub struct ").filter_map(|item| Some(item.split_once(" { pub ")?.0))
}

/// From `NAME: Type = Type(3)`, the value of each enumerator and the size of its type.
fn constants(bindings: &str) -> Facts {
    let facts = items(bindings, "pub const ").filter_map(|item| {
        let (name, rest) = item.split_once(':').unwrap();
        let value = rest.split(['(', ')']).nth(1).unwrap().parse().unwrap();
        (!UNSTABLE.contains(&name)).then(|| [(name.into(), value), (format!("sizeof({name})"), 4)])
    });
    facts.flatten().collect()
}

/// From `name(a: A, b: B) -> R`, that the function has that type in C.
fn signatures(bindings: &str) -> Facts {
    let (_, table) = bindings.split_once("functions!").unwrap();
    let facts = items(table, "pub fn ").map(|item| {
        let [name, parameters, output] = item.split(['(', ')']).collect::<Vec<_>>()[..] else {
            panic!("cannot read {item}");
        };
        let types = parameters.split(',').filter_map(|parameter| parameter.split_once(": "));
        let types: Vec<_> = types.map(|(_, rust)| c_type(rust.trim())).collect();
        let types = if types.is_empty() { "void".into() } else { types.join(", ") };
        let output = output.strip_prefix(" -> ").map_or("void".into(), c_type);
        (format!("__builtin_types_compatible_p(__typeof__({name}), {output} ({types}))"), 1)
    });
    facts.collect()
}

fn c_type(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*mut", pointee)) => format!("{} *", c_type(pointee)),
        Some(("*const", pointee)) => format!("{} const *", c_type(pointee)),
        _ => match rust.trim_start_matches("::core::ffi::c_") {
            "uchar" => "unsigned char",
            "uint" => "unsigned",
            "ulonglong" => "unsigned long long",
            "usize" => "size_t",
            "u64" => "uint64_t",
            "i64" => "int64_t",
            "f32" => "float",
            same => same,
        }
        .into(),
    }
}
