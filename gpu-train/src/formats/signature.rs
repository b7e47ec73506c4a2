//! Naming a file that a reader has refused, by its first bytes.

/// What the file seems to be, and what to do about it.
pub fn identify(bytes: &[u8]) -> Option<String> {
    let sound = |name| Some(format!("{name} sound: {CONVERT_SOUND}"));
    let start = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    match bytes {
        [b'f', b'L', b'a', b'C', ..] => sound("FLAC"),
        [b'O', b'g', b'g', b'S', ..] => sound("Ogg"),
        [b'I', b'D', b'3', 2..=4, ..] | [0xff, 0xf2 | 0xf3 | 0xfa | 0xfb, ..] => sound("MP3"),
        [_, _, _, _, b'f', b't', b'y', b'p', ..] => sound("MP4"),
        [b'F', b'O', b'R', b'M', _, _, _, _, b'A', b'I', b'F', ..] => sound("AIFF"),
        [b'R', b'I', b'F', b'X', ..] => sound("big-endian WAV"),
        [b'R', b'F', b'6', b'4', ..] | [b'B', b'W', b'6', b'4', ..] => sound("RF64"),
        [b'r', b'i', b'f', b'f', 0x2e, ..] => sound("Wave64"),
        [b'N', b'I', b'S', b'T', b'_', ..] => sound("NIST SPHERE"),
        [0x89, b'H', b'D', b'F', ..] => Some("an HDF5 file: export the data from it".into()),
        [b'P', b'A', b'R', b'1', ..] => Some("a Parquet table: save it as CSV".into()),
        _ if start.starts_with(LFS_POINTER) => {
            Some("a Git LFS pointer: fetch the file itself with `git lfs pull`".into())
        }
        _ if start.starts_with(b"<!doctype html") || start.starts_with(b"<html") => {
            Some("a web page, as a failed download leaves: download the file itself".into())
        }
        _ => None,
    }
}

pub const LFS_POINTER: &[u8] = b"version https://git-lfs";
pub const CONVERT_SOUND: &str = "convert it to plain WAV, as `ffmpeg -i FILE new.wav` does";
