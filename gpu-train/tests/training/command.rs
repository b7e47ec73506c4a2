//! Running the command, and small data for each recipe.

use std::f32::consts::TAU;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use gpu_train::formats::write_wav;
use serde_json::Value;
use tempfile::TempDir;

/// Each recipe with a small model, on the data of a [`Workspace`].
pub const RECIPES: [&str; 7] = [
    "text --data verse.txt --hidden 16 --layers 2 --batch 4 --length 70 --sample-length 5",
    "audio --data tones.wav --channels 8 --layers 3 --batch 4 --length 128",
    "gan --data bars --channels 4 --critic-updates 2 --batch 16",
    "classify --data bars --channels 4 --batch 16",
    "dynamics --data system.csv --batch 64",
    "language --model llama --data chats.jsonl --lora 2 --length 48 --batch 2 --learning-rate 0.02",
    "classify --data photos --channels 4 --size 12 --batch 8",
];

pub struct Outcome {
    pub status: i32,
    pub output: String,
    pub errors: String,
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code().unwrap(),
            output: String::from_utf8(output.stdout).unwrap(),
            errors: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}", self.errors);
        serde_json::from_str(self.output.lines().last().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, status: i32, cause: &str) {
        assert_eq!((self.status, self.output.as_str()), (status, ""), "{}", self.errors);
        assert!(self.errors.contains(cause), "{}", self.errors);
    }
}

pub fn program() -> PathBuf {
    // A bundled test finds the bundled program.
    let built = Path::new(env!("CARGO_BIN_EXE_gpu-train"));
    fs::canonicalize(if built.exists() { built } else { "dist/gpu-train".as_ref() }).unwrap()
}

pub fn verse() -> String {
    "The café’s quick brown fox\njumps over the lazy dog.\n".repeat(40)
}

/// A folder that holds data for every recipe, in which the command runs.
pub struct Workspace(TempDir);

impl Workspace {
    pub fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        fs::write(workspace.path("verse.txt"), verse()).unwrap();
        fs::write(workspace.path("system.csv"), trajectory()).unwrap();
        let tone = |t: usize| 0.4 * (TAU * (t % 23) as f32 / 23.0).sin();
        write_wav(workspace.path("tones.wav"), &(0..6000).map(tone).collect::<Vec<_>>(), 8000)
            .unwrap();
        fs::create_dir(workspace.path("bars")).unwrap();
        for (part, count) in [("train", 100), ("t10k", 40)] {
            let (images, labels) = bars(count);
            fs::write(workspace.path(&format!("bars/{part}-images-idx3-ubyte")), images).unwrap();
            fs::write(workspace.path(&format!("bars/{part}-labels-idx1-ubyte")), labels).unwrap();
        }
        crate::language::prepare(&workspace);
        crate::photos::prepare(&workspace);
        workspace
    }

    pub fn remove_test_images(&self) {
        for kind in ["images-idx3", "labels-idx1"] {
            fs::remove_file(self.path(&format!("bars/t10k-{kind}-ubyte"))).unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(program());
        command.current_dir(&self.0).args(arguments.split_whitespace());
        command.env("GPU_TRAIN_CACHE", self.path("cache"));
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    /// On a machine with two cards of `sm_{arch}` and none of NVIDIA's libraries.
    pub fn run_on_stand_in(&self, arch: u32, arguments: &str) -> Outcome {
        let mut command = self.command(arguments);
        cuda_sys::stand_in::set_machine(&mut command, self.0.path(), arch);
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.run(&format!("{arguments} --json")).json()
    }
}

/// Numbers from 0 to 1, the same each time.
pub fn noise() -> impl FnMut() -> f64 {
    let mut state = 1u64;
    move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 32) as f64 / 2f64.powi(32)
    }
}

/// IDX files of 10 x 14 images, each with a bright row (class 0) or column (class 1).
fn bars(count: u32) -> (Vec<u8>, Vec<u8>) {
    let header =
        |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>();
    let (mut images, mut labels) = (header(&[0x803, count, 10, 14]), header(&[0x801, count]));
    let mut noise = noise();
    for class in (0..count as usize).map(|index| index % 2) {
        let place = 2 + (6.0 * noise()) as usize;
        let is_lit = |at: usize| [at / 14, at % 14][class] == place;
        images.extend((0..140).map(|at| 200 * u8::from(is_lit(at)) + (50.0 * noise()) as u8));
        labels.push(class as u8);
    }
    (images, labels)
}

/// The terms of [`trajectory`], of 36 that the model has.
pub const SYSTEM: [(&str, &str, f64); 10] = [
    ("x1", "x1", -0.2),
    ("x1", "u", 0.5),
    ("x2", "x1", 0.3),
    ("x2", "x2", -0.1),
    ("x2", "p*x3", -0.2),
    ("x3", "x2", 0.25),
    ("x3", "x3", -0.3),
    ("x4", "x4", -0.15),
    ("x4", "p*x1", 40.0),
    ("x4", "u", -10.0),
];

fn trajectory() -> String {
    let (mut table, mut noise, mut x) = ("u,p,x1,x2,x3,x4\n".to_owned(), noise(), [0.0; 4]);
    for _ in 0..1000 {
        let (u, p, [x1, x2, x3, x4]) = (2.0 * noise() - 1.0, noise(), x);
        writeln!(table, "{u},{p},{x1},{x2},{x3},{x4}").unwrap();
        x = [
            x1 - 0.2 * x1 + 0.5 * u,
            x2 + 0.3 * x1 - 0.1 * x2 - 0.2 * p * x3,
            x3 + 0.25 * x2 - 0.3 * x3,
            x4 - 0.15 * x4 + 40.0 * p * x1 - 10.0 * u,
        ];
    }
    table
}
