//! Host arenas under `ulimit -v`. The limit is the process's, so this program has one test.

mod common;

use common::*;
use gpu_alloc::{Arena, Cause};

#[test]
#[cfg(target_os = "linux")]
fn host_arenas_work_where_address_space_is_scarce() {
    let limit = libc::rlimit { rlim_cur: 2 << 30, rlim_max: 2 << 30 };
    // SAFETY: `limit` is valid for reading.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);

    let arenas: Vec<_> = (0..200).map(|_| Arena::builder().host().unwrap()).collect();
    let arena = &arenas[0];
    let blocks: Vec<_> = (0..10).map(|seed| Filled::new(arena, 9 * MIB, seed).unwrap()).collect();

    let pin = blocks[0].block.pin();
    assert_eq!(out_of_memory(allocate(arena, 200 * MIB)).cause, Cause::Pins);
    assert_eq!(arena.hold().address(&blocks[0].block), pin.address());
    drop(pin);
    allocate(arena, 200 * MIB).unwrap();

    out_of_memory(allocate(arena, 2 << 30));
    allocate(arena, 250 * MIB).unwrap();
    blocks.iter().for_each(Filled::check);
    allocate(&Arena::builder().dry_run().unwrap(), 1 << 40).unwrap();
}
