//! Turning a program into CUDA C++. Sizes, strides and scalars stay arguments, so new shapes
//! compile nothing.

use std::fmt::{self, Display, Formatter};

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use super::arguments::IndexType;
use crate::backend::Fold;
use crate::backend::program::{Code, Instruction, Operation, Program};
use crate::base::{DType, Scalar};

/// How a thread's elements of an operand lie: see the kernels' `group.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Strided,
    Packed,
    Repeated,
}

/// What a kernel does with the results of its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Skeleton {
    Map { rank: usize },
    Reduce { fold: Fold, along_memory: bool, kept_rank: usize, folded_rank: usize },
}

/// All but the code that a generated kernel is specialised for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub skeleton: Skeleton,
    pub index: IndexType,
    /// The elements that a thread takes at a time.
    pub group: usize,
    pub neighbours: bool,
    /// For the inputs, and then a map's outputs. There is at least one.
    pub accesses: SmallVec<[Access; 24]>,
}

pub(super) fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::U8 => "u8",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::Bf16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
    }
}

/// A line that compiles only if the kernel's `Arguments` have the size of `A`.
pub(super) fn size_check<A>() -> String {
    format!("static_assert(sizeof(Arguments) == {}, \"not as in Rust\");\n", size_of::<A>())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct MapArguments {
    pub fault: u64,
    pub count: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReduceArguments {
    pub kept_count: usize,
    pub folded_count: usize,
    pub share: usize,
    pub lanes: usize,
}

/// Displays as the kernel's whole source.
pub(super) struct Generated<'a> {
    pub code: &'a Code,
    pub variant: &'a Variant,
}

impl Generated<'_> {
    pub fn entry(&self) -> &'static str {
        if let Skeleton::Map { .. } = self.variant.skeleton { "map" } else { "reduce" }
    }

    fn write_constants(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Variant { skeleton, index, group, neighbours, accesses } = self.variant;
        let is_scalar =
            |instruction: &&Instruction| matches!(instruction.operation, Operation::Scalar(_));
        let scalars = self.code.instructions.iter().filter(is_scalar).count() + 1;
        writeln!(f, "typedef {} Index;\nconstexpr bool NEIGHBOURS = {neighbours};", index.name())?;
        writeln!(f, "constexpr int GROUP = {group};")?;
        writeln!(f, "constexpr int OPERANDS = {}, SCALARS = {scalars};", accesses.len())?;
        match *skeleton {
            Skeleton::Map { rank } => writeln!(f, "constexpr int RANK = {rank};"),
            Skeleton::Reduce { fold, along_memory, kept_rank, folded_rank } => {
                let (dtype, outputs) =
                    (self.code.dtype(self.code.results[0]), self.code.results.len());
                let (function, neutral) = match fold {
                    Fold::Sum => ("add", 0.0),
                    Fold::Product => ("mul", 1.0),
                    Fold::Max => ("max", f64::NEG_INFINITY),
                    Fold::Min => ("min", f64::INFINITY),
                };
                let neutral = Scalar::Float(neutral).saturated(dtype).to_bits(dtype);
                writeln!(f, "constexpr int KEPT_RANK = {kept_rank}, FOLDED_RANK = {folded_rank};")?;
                writeln!(f, "constexpr int OUTPUTS = {outputs};")?;
                writeln!(f, "constexpr bool ALONG_MEMORY = {along_memory};")?;
                writeln!(f, "typedef {} T;", c_type(dtype))?;
                writeln!(f, "DEVICE T fold(T a, T b) {{ return op::{function}(a, b); }}")?;
                writeln!(f, "DEVICE T neutral() {{ return from_bits<T>({neutral:#x}ull); }}")
            }
        }
    }

    fn write_evaluate(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (Code { instructions, results }, accesses) = (self.code, &self.variant.accesses);
        let stores = matches!(self.variant.skeleton, Skeleton::Map { .. });
        let access = |operand: usize| {
            format!("{operand}, {}", format!("{:?}", accesses[operand]).to_uppercase())
        };
        let terms = if stores { "" } else { ", T (&terms)[OUTPUTS][GROUP]" };
        writeln!(
            f,
            "DEVICE void evaluate(const Group& group, const u64 (&scalars)[SCALARS]{terms}) {{"
        )?;
        for (register, &Instruction { operation, dtype }) in instructions.iter().enumerate() {
            match operation {
                Operation::Load(input) => {
                    writeln!(f, "    {} in{register}[GROUP];", c_type(dtype))?;
                    writeln!(f, "    group.load<{}>(in{register});", access(input.into()))?;
                }
                Operation::Position(input) => writeln!(
                    f,
                    "    i64 in{register}[GROUP];\n    group.positions<{input}>(in{register});"
                )?,
                _ => {}
            }
        }
        for (output, &result) in results.iter().enumerate() {
            match stores {
                true => writeln!(f, "    {} out{output}[GROUP];", c_type(self.code.dtype(result)))?,
                false => writeln!(f, "    T (&out{output})[GROUP] = terms[{output}];")?,
            }
        }
        writeln!(f, "#pragma unroll\n    for (int e = 0; e < GROUP; e++) {{")?;
        for (register, &instruction) in instructions.iter().enumerate() {
            let (name, value) = (c_type(instruction.dtype), expression(self.code, register));
            writeln!(f, "        const {name} r{register} = {value};")?;
        }
        for (output, result) in results.iter().enumerate() {
            writeln!(f, "        out{output}[e] = r{result};")?;
        }
        writeln!(f, "    }}")?;
        for output in (0..results.len()).filter(|_| stores) {
            let access = access(accesses.len() - results.len() + output);
            writeln!(f, "    group.store<{access}>(out{output});")?;
        }
        writeln!(f, "}}")
    }
}

fn expression(code: &Code, register: usize) -> String {
    let Instruction { operation, dtype } = code.instructions[register];
    let name = c_type(dtype);
    match operation {
        Operation::Load(_) | Operation::Position(_) => format!("in{register}[e]"),
        Operation::Scalar(index) => format!("from_bits<{name}>(scalars[{index}])"),
        Operation::Literal(bits) => format!("from_bits<{name}>({bits:#x}ull)"),
        Operation::Cast(a) if dtype == DType::Bool => format!("r{a} != 0"),
        Operation::Cast(a) if code.dtype(a).is_float() && !dtype.is_float() => {
            format!("op::saturate<{name}>(r{a})")
        }
        Operation::Cast(a) => format!("({name})r{a}"),
        Operation::Unary(op, a) => format!("op::{op:?}(r{a})").to_lowercase(),
        Operation::Binary(op, a, b) => format!("op::{op:?}(r{a}, r{b})").to_lowercase(),
        Operation::Select(condition, a, b) => format!("r{condition} != 0 ? r{a} : r{b}"),
        Operation::Uniform { position, seed, draw, lane } => {
            format!(
                "uniform<{name}>(philox(r{position}, r{seed}, whole_draw(r{draw}, scalars[SCALARS - 1]), {lane}))"
            )
        }
    }
}

/// A program that draws nothing, as `formula(const f32* in, f32* out)` for a written kernel to call.
pub(crate) fn device_function(Program { code, scalars }: &Program) -> String {
    let scalars: String = scalars.iter().map(|bits| format!("{bits:#x}ull, ")).collect();
    let mut lines = vec![format!("const u64 scalars[] = {{{scalars}0}};")];
    for (register, instruction) in code.instructions.iter().enumerate() {
        let value = match instruction.operation {
            Operation::Load(input) => format!("in[{input}]"),
            _ => expression(code, register),
        };
        lines.push(format!("const {} r{register} = {value};", c_type(instruction.dtype)));
    }
    lines.extend(
        code.results.iter().enumerate().map(|(at, result)| format!("out[{at}] = r{result};")),
    );
    format!("DEVICE void formula(const f32* in, f32* out) {{\n{}\n}}\n", lines.join("\n"))
}

impl Display for Generated<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(gpu_kernels::PRELUDE)?;
        self.write_constants(f)?;
        f.write_str(gpu_kernels::LOOPS)?;
        f.write_str(gpu_kernels::GROUP)?;
        self.write_evaluate(f)?;
        match self.variant.skeleton {
            Skeleton::Map { .. } => {
                write!(f, "{}{}", gpu_kernels::MAP, size_check::<MapArguments>())
            }
            _ => write!(f, "{}{}", gpu_kernels::REDUCE, size_check::<ReduceArguments>()),
        }
    }
}
