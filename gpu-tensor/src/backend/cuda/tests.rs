//! Compiles a sample of the generated kernels, which needs NVRTC but no GPU.

use cuda_sys::nvrtc::Compiler;
use cuda_sys::testing::architectures;

use super::arguments::IndexType;
use super::codegen::{Access, Generated, Skeleton, Variant};
use super::kernels::{GENERATED_OPTIONS, WRITTEN_OPTIONS, Written, acting_as};
use crate::backend::Fold;
use crate::backend::program::{Binary, Operation, Program, Unary};
use crate::base::DType;

const NUMBERS: [DType; 5] = [DType::F32, DType::F64, DType::I32, DType::I64, DType::U8];
/// The types that have no arithmetic of their own.
const STORED: [DType; 2] = [DType::Bool, DType::Bf16];

/// Compiles for each of the [`architectures`].
fn compile_everywhere(source: &str, options: &[&str]) {
    for arch in architectures() {
        let cubin = Compiler::load_for(arch).unwrap().compile(source, arch, options).unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
    }
}

impl Written {
    /// A family is compiled whole, whichever entry is asked for.
    pub fn assert_compiles<A>(&self) {
        let source = self.source::<A>();
        assert!(self.entry.is_empty() || source.contains(&format!("KERNEL({},", self.entry)));
        compile_everywhere(&source, WRITTEN_OPTIONS);
    }

    /// For a kernel that only some cards have.
    pub fn assert_compiles_for<A>(&self, arch: u32) {
        let compiled =
            Compiler::load_for(arch).unwrap().compile(&self.source::<A>(), arch, &self.options());
        assert!(compiled.unwrap().starts_with(b"\x7fELF"));
    }

    /// Its code for a card of `arch` that acts as `older`.
    pub fn compile<A>(&self, arch: u32, older: u32) -> Vec<u8> {
        let acting = acting_as(older);
        let options = [WRITTEN_OPTIONS, &[&acting]].concat();
        Compiler::load_for(arch).unwrap().compile(&self.source::<A>(), arch, &options).unwrap()
    }
}

/// Every operation that `dtype` allows, on inputs of every type, and a cast to every type.
fn everything(dtype: DType) -> Program {
    use {Binary::*, Unary::*};
    let mut program = Program::identity(NUMBERS.into_iter().chain(STORED));
    let loaded = std::mem::take(&mut program.code.results);
    let inputs: Vec<_> = loaded.iter().map(|&input| program.cast(input, dtype)).collect();
    let mut value = program.scalar(2.into(), dtype);
    for op in [
        Neg, Abs, Sign, Relu, Floor, Round, Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Sigmoid,
        Erf,
    ] {
        if dtype.is_float() || !op.needs_float() {
            value = program.push(Operation::Unary(op, value), dtype);
        }
    }
    for (op, &input) in [Add, Sub, Mul, Div, Rem, Pow, Atan2, Min, Max, Eq, Ne, Lt, Le]
        .into_iter()
        .zip(inputs.iter().cycle())
    {
        if dtype.is_float() || ![Pow, Atan2].contains(&op) {
            value = program.push(Operation::Binary(op, value, input), dtype);
        }
    }
    let position = program.push(Operation::Position(7), DType::I64);
    let other = match dtype.is_float() {
        true => program.push(
            Operation::Uniform { position, seed: loaded[3], draw: loaded[3], lane: 1 },
            dtype,
        ),
        false => program.push(Operation::Literal(1), dtype),
    };
    let value = program.push(Operation::Select(inputs[5], value, other), dtype);
    let single = program.cast(value, DType::F32);
    program.push(Operation::Unary(Rank, single), DType::I32);
    NUMBERS.into_iter().chain(STORED).for_each(|output| program.output(value, output));
    program
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_maps() {
    for (number, dtype) in NUMBERS.into_iter().enumerate() {
        let (neighbours, index) =
            (number % 2 == 0, if number % 3 == 2 { IndexType::U64 } else { IndexType::U32 });
        let wide = if neighbours { Access::Packed } else { Access::Strided };
        let accesses = [Access::Repeated, Access::Strided].into_iter().chain([wide; 13]).collect();
        let (skeleton, group) =
            (Skeleton::Map { rank: number + 1 }, if number % 4 == 0 { 8 } else { 4 });
        let variant = &Variant { skeleton, index, group, neighbours, accesses };
        compile_everywhere(
            &Generated { code: &everything(dtype).code, variant }.to_string(),
            GENERATED_OPTIONS,
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_reductions() {
    let folds = [Fold::Sum, Fold::Max, Fold::Product, Fold::Min].into_iter().cycle();
    for (number, (fold, dtype)) in folds.zip(NUMBERS.into_iter().cycle()).take(8).enumerate() {
        let (along_memory, neighbours) = (number % 2 == 0, number % 4 < 2);
        let skeleton = Skeleton::Reduce {
            fold,
            along_memory,
            kept_rank: 1 + number % 2,
            folded_rank: 1 + number % 3,
        };
        let index = if number < 4 { IndexType::U32 } else { IndexType::U64 };
        let accesses =
            [if neighbours { Access::Packed } else { Access::Strided }, Access::Repeated]
                .into_iter()
                .collect();
        let (stored, group) = if number % 3 == 0 { (DType::Bf16, 8) } else { (dtype, 4) };
        let code = &Program::identity([stored, dtype]).stored_as([dtype; 2]).code;
        let variant = &Variant { skeleton, index, group, neighbours, accesses };
        compile_everywhere(&Generated { code, variant }.to_string(), GENERATED_OPTIONS);
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_the_thin_products() {
    Written::new(gpu_kernels::THIN_MATMUL, "", DType::F32)
        .assert_compiles::<super::thin_matmul::Arguments>();
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_refuses_arguments_of_another_size() {
    let source = Written::new(gpu_kernels::THIN_MATMUL, "", DType::F32).source::<[u64; 8]>();
    let error = Compiler::load_for(90).unwrap().compile(&source, 90, WRITTEN_OPTIONS).unwrap_err();
    assert!(error.to_string().contains("not as in Rust"), "{error}");
}
