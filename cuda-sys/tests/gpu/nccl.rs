//! Two NCCL processes that share one card, and meet over loopback.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cuda_sys::nccl::{Nccl, Reduction, UniqueId};
use cuda_sys::{DeviceBuffer, Element};

const LIMIT: Duration = Duration::from_secs(90);
/// NCCL refuses two ranks on one card unless they seem to be on different hosts.
const APART: [(&str, &str); 5] = [
    ("NCCL_NET", "Socket"),
    ("NCCL_SOCKET_IFNAME", "lo"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_IB_DISABLE", "1"),
];

fn eventually<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < LIMIT {
        match poll() {
            None => thread::sleep(Duration::from_millis(20)),
            found => return found,
        }
    }
    None
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn gpu_two_ranks_agree_and_one_outlives_the_other() {
    if let (Ok(rank), Some(folder)) = (env::var("TEST_RANK"), env::var_os("TEST_FOLDER")) {
        return be_rank(rank.parse().unwrap(), folder.as_ref());
    }
    let folder = tempfile::tempdir().unwrap();
    let children = ["0", "1"].map(|rank| {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"]);
        child.envs(APART).env("NCCL_HOSTID", format!("host{rank}"));
        child.env("TEST_RANK", rank).env("TEST_FOLDER", folder.path()).spawn().unwrap()
    });
    let passed = children.map(|mut child| {
        eventually(|| child.try_wait().unwrap());
        child.kill().and_then(|()| child.wait()).unwrap().success()
    });
    assert_eq!(passed, [true; 2]);
    assert!(folder.path().join("survived").exists());
}

fn be_rank(rank: usize, folder: &Path) {
    let (nccl, stream) = (Nccl::load().unwrap(), super::stream());
    if rank == 0 {
        fs::write(folder.join("id"), nccl.unique_id().unwrap().0).unwrap();
    }
    let id = eventually(|| fs::read(folder.join("id")).ok()?.try_into().ok()).unwrap();
    let mut group = nccl.join(&stream, UniqueId(id), rank, 2).unwrap();
    let buffer = DeviceBuffer::new(stream.context(), 16).unwrap();
    let (data, mut values) = (buffer.address(), [[1f32, 5.0][rank]; 4]);
    // SAFETY: the buffer holds four floats, and outlives the work.
    unsafe {
        stream.upload(data, bytemuck::bytes_of(&values)).unwrap();
        for (at, reduction) in [(0, Reduction::Sum), (4, Reduction::Mean), (8, Reduction::Max)] {
            group.all_reduce(data + at, 1, Element::F32, reduction).unwrap();
        }
        group.broadcast(data + 12, 4, 0).unwrap();
        group.wait(LIMIT).unwrap();
        stream.download(bytemuck::bytes_of_mut(&mut values), data).unwrap();
    }
    assert_eq!(values, [6.0, 3.0, 5.0, 1.0]);

    if rank == 1 {
        eventually(|| folder.join("agreed").exists().then_some(())).unwrap();
        std::process::exit(0);
    }
    fs::write(folder.join("agreed"), "").unwrap();
    // SAFETY: as above.
    let alone = unsafe { group.all_reduce(data, 4, Element::F32, Reduction::Sum) };
    let error = alone.and_then(|()| group.wait(Duration::from_secs(5))).unwrap_err();
    group.abort().unwrap();
    stream.synchronize().unwrap();
    println!("with its peer gone: {error}");
    fs::write(folder.join("survived"), "").unwrap();
}
