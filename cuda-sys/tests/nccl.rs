//! The checks around NCCL, on the stand-in.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cuda_sys::nccl::{Nccl, Reduction, UniqueId};
use cuda_sys::sys::driver::CUDA_ERROR_NOT_READY;
use cuda_sys::{Context, DeviceBuffer, Element, Error, Stream, stand_in};

fn install(root: &Path, child: &mut Command) {
    std::fs::create_dir(root.join("lib")).unwrap();
    std::fs::write(root.join("lib/libnccl.so.2"), stand_in::IMAGE).unwrap();
    child.env("CUDA_HOME", root);
}

fn open() -> (Nccl, Stream, DeviceBuffer) {
    let context = Context::new(1).unwrap();
    (Nccl::load().unwrap(), Stream::new(&context).unwrap(), DeviceBuffer::new(&context, 8).unwrap())
}

#[test]
fn a_group_reduces_in_place_and_refuses_bad_arguments() {
    stand_in::run_with(install, |driver| {
        let (nccl, stream, buffer) = open();
        assert_eq!(nccl.path(), driver.folder().join("lib/libnccl.so.2"));
        assert_eq!(nccl.version(), (2, 28, 3));
        let id = nccl.unique_id().unwrap();
        assert!(matches!(nccl.join(&stream, id, 2, 2), Err(Error::Invalid(_))));
        let stranger = nccl.join(&stream, UniqueId([0; 128]), 0, 2);
        assert!(matches!(stranger, Err(Error::Library { code: 4, .. })));

        let mut group = nccl.join(&stream, id, 1, 2).unwrap();
        let (data, mut values) = (buffer.address(), [1f32, 2.5]);
        // SAFETY: the buffer holds two floats, and the other calls are refused.
        unsafe {
            stream.upload(data, bytemuck::bytes_of(&values)).unwrap();
            group.broadcast(data, 8, 0).unwrap();
            group.all_reduce(data, 2, Element::F32, Reduction::Sum).unwrap();
            stream.download(bytemuck::bytes_of_mut(&mut values), data).unwrap();
            assert!(matches!(group.broadcast(data, 8, 2), Err(Error::Invalid(_))));
            let misaligned = group.all_reduce(data + 1, 1, Element::F32, Reduction::Sum);
            assert!(matches!(misaligned, Err(Error::Invalid(_))));
        }
        assert_eq!(values, [2.0, 5.0]);
        group.close().unwrap();
        assert_eq!(driver.usage(0).calls, 0);
    });
}

#[test]
fn a_wait_ends_when_a_peer_is_silent_or_gone() {
    stand_in::run_with(install, |driver| {
        let (nccl, stream, buffer) = open();
        let mut group = nccl.join(&stream, nccl.unique_id().unwrap(), 0, 3).unwrap();
        driver.fail("cuStreamQuery", 0, CUDA_ERROR_NOT_READY);
        group.wait(Duration::MAX).unwrap();
        driver.fail("cuStreamQuery", 0, CUDA_ERROR_NOT_READY);
        assert_eq!(group.wait(Duration::ZERO), Err(Error::TimedOut(Duration::ZERO)));

        // SAFETY: the buffer holds two floats.
        unsafe { group.all_reduce(buffer.address(), 2, Element::F32, Reduction::Mean) }.unwrap();
        let message = group.wait(Duration::MAX).unwrap_err().to_string();
        assert!(message.ends_with("a peer left"), "{message}");
        group.abort().unwrap();
    });
}
