//! The wrappers against the stand-in driver, with and without faults.

use std::ffi::c_void;
use std::thread;

use cuda_sys::stand_in::{self, Usage};
use cuda_sys::sys::driver as cu;
use cuda_sys::vmm::Reservation;
use cuda_sys::{
    Context, DeviceBuffer, DevicePtr, Error, Event, Function, LaunchConfig, Module, Stream,
};

const PAGE: usize = 2 << 20;
const ONE_THREAD: LaunchConfig = LaunchConfig { grid: [1; 3], block: [1; 3], shared_bytes: 0 };

unsafe extern "C" fn increment(arguments: *const *const c_void) {
    // SAFETY: the one parameter is the address of a byte.
    unsafe { **arguments.read().cast::<*mut u8>() += 1 };
}

/// One of each owner, with a page mapped.
struct Owners {
    stream: Stream,
    event: Event,
    buffer: DeviceBuffer,
    range: Reservation,
    increment: Function,
}

impl Owners {
    fn new(driver: &stand_in::StandIn, context: &Context) -> Self {
        driver.define_kernel("increment", increment);
        let mut range = Reservation::new(context, 4 * PAGE).unwrap();
        range.map(0, PAGE).unwrap();
        Self {
            stream: Stream::new(context).unwrap(),
            event: Event::new(context).unwrap(),
            buffer: DeviceBuffer::new(context, 1).unwrap(),
            range,
            increment: Module::load(context, b"").unwrap().function("increment").unwrap(),
        }
    }

    /// Sends a byte through every owner.
    fn add_one(&self, byte: u8) -> cuda_sys::Result<u8> {
        let (first, second): (DevicePtr, _) = (self.buffer.address(), self.range.base());
        let mut result = [0];
        // SAFETY: both addresses have a byte behind them.
        unsafe {
            self.stream.upload(first, &[byte])?;
            self.stream.launch(&self.increment, ONE_THREAD, &[(&raw const first).cast()])?;
            self.stream.copy(second, first, 1)?;
            self.event.record(&self.stream)?;
            self.stream.download(&mut result, second)?;
        }
        Ok(result[0])
    }
}

fn on_a_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn held(usage: Usage) -> [usize; 3] {
    [usage.bytes, usage.addresses, usage.objects]
}

#[test]
fn the_second_card_works_from_any_thread_and_leaves_the_first_untouched() {
    stand_in::run(|driver| {
        let context = on_a_new_thread(|| Context::new(1).unwrap());
        assert_eq!((context.ordinal(), context.name()), (1, "Stand-in 1"));
        let owners = on_a_new_thread(|| Owners::new(driver, &context));
        assert_eq!(on_a_new_thread(|| owners.add_one(41)), Ok(42));
        assert_eq!(driver.usage(1).bytes, PAGE + 1);

        on_a_new_thread(|| drop(owners));
        assert_eq!(held(driver.usage(1)), [0; 3]);
        assert_eq!(driver.usage(0), Usage::default());
    });
}

#[test]
fn one_thread_alternates_between_cards() {
    stand_in::run(|driver| {
        let [first, second] = [0, 1].map(|n| Owners::new(driver, &Context::new(n).unwrap()));
        assert_eq!([first.add_one(1), second.add_one(2), first.add_one(3)], [Ok(2), Ok(3), Ok(4)]);
        drop((second, first));
        assert_eq!([0, 1].map(|n| held(driver.usage(n))), [[0; 3]; 2]);
    });
}

#[test]
fn objects_of_different_cards_do_not_mix() {
    stand_in::run(|driver| {
        let [first, second] = [0, 1].map(|n| Owners::new(driver, &Context::new(n).unwrap()));
        let address = first.buffer.address();
        // SAFETY: the kernel takes the address of a byte.
        let launch = unsafe {
            first.stream.launch(&second.increment, ONE_THREAD, &[(&raw const address).cast()])
        };
        assert_eq!(launch.unwrap_err().to_string(), "the kernel belongs to cuda:1, not cuda:0");
        assert!(matches!(first.event.record(&second.stream), Err(Error::Invalid(_))));
    });
}

#[test]
fn a_card_that_is_not_there_is_named() {
    stand_in::run(|driver| {
        let message = Context::new(2).unwrap_err().to_string();
        assert!(message.contains("no GPU cuda:2") && message.contains("sees 2"), "{message}");
        assert!(message.contains(driver.folder().to_str().unwrap()), "{message}");

        driver.fail("cuInit", 0, cu::CUDA_ERROR_NO_DEVICE);
        assert_eq!(cuda_sys::device_count(), Ok(0));
    });
}

#[test]
fn an_old_driver_says_so() {
    stand_in::run(|driver| {
        driver.set_version(11, 8);
        assert_eq!(
            Context::new(0).unwrap_err().to_string(),
            "the NVIDIA driver is too old: it supports CUDA 11.8, and 12.0 is needed"
        );
    });
}

#[test]
fn a_lost_context_asks_for_a_restart_and_everything_still_drops() {
    stand_in::run(|driver| {
        let [first, second] = [0, 1].map(|n| Owners::new(driver, &Context::new(n).unwrap()));
        driver.lose_context(0);
        let error = first.add_one(1).unwrap_err();
        assert!(error.is_sticky() && !error.is_out_of_memory());
        assert!(error.to_string().contains("the process needs a restart"), "{error}");
        drop(first);
        assert_eq!(second.add_one(1), Ok(2));
    });
}

#[test]
fn refused_growth_is_out_of_memory_and_can_be_retried() {
    stand_in::run(|driver| {
        let context = Context::new(0).unwrap();
        let mut range = Reservation::new(&context, 4 * PAGE).unwrap();
        driver.set_capacity(0, PAGE);
        let error = range.map(0, 2 * PAGE).unwrap_err();
        assert!(error.is_out_of_memory() && !error.is_sticky(), "{error}");

        driver.set_capacity(0, 3 * PAGE);
        range.map(0, 2 * PAGE).unwrap();
        assert_eq!(context.memory_info().unwrap().free, PAGE);
    });
}

#[test]
fn a_mapping_that_fails_at_any_step_changes_nothing() {
    stand_in::run(|driver| {
        let mut range = Reservation::new(&Context::new(0).unwrap(), PAGE).unwrap();
        let before = held(driver.usage(0));
        for step in ["cuMemCreate", "cuMemMap", "cuMemSetAccess"] {
            driver.fail(step, 0, cu::CUDA_ERROR_OUT_OF_MEMORY);
            assert!(matches!(range.map(0, PAGE), Err(Error::Driver { call, .. }) if call == step));
            assert_eq!(held(driver.usage(0)), before, "{step}");
        }
        range.map(0, PAGE).unwrap();
    });
}

#[test]
fn only_whole_vacant_pages_map_and_only_whole_pieces_unmap() {
    stand_in::run(|driver| {
        let context = Context::new(0).unwrap();
        assert!(matches!(Reservation::new(&context, usize::MAX), Err(Error::Invalid(_))));
        let mut range = Reservation::new(&context, 4 * PAGE - 1).unwrap();
        range.map(PAGE, 2 * PAGE).unwrap();

        let huge = usize::MAX / PAGE * PAGE;
        let ragged = [(0, 0), (0, 1), (1, PAGE)];
        let outside = [(3 * PAGE, 2 * PAGE), (huge, huge)];
        let overlapping = [(0, 2 * PAGE), (2 * PAGE, PAGE), (0, 4 * PAGE)];
        for (offset, bytes) in [&ragged[..], &outside, &overlapping].concat() {
            assert!(matches!(range.map(offset, bytes), Err(Error::Invalid(_))), "{offset} {bytes}");
        }
        range.map(0, PAGE).unwrap();
        range.map(3 * PAGE, PAGE).unwrap();

        // SAFETY: no work is queued.
        unsafe {
            assert!(matches!(range.unmap(PAGE, PAGE), Err(Error::Invalid(_))));
            range.unmap(PAGE, 2 * PAGE).unwrap();
        }
        assert_eq!(driver.usage(0).bytes, 2 * PAGE);
    });
}

#[test]
fn failures_name_the_kernel() {
    stand_in::run(|driver| {
        let context = Context::new(0).unwrap();
        let error = Module::load(&context, b"").unwrap().function("absent").unwrap_err();
        assert!(error.to_string().contains("absent"), "{error}");

        let owners = Owners::new(driver, &context);
        driver.fail("cuLaunchKernel", 0, cu::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
        let error = owners.add_one(0).unwrap_err();
        assert!(error.to_string().contains("launching increment"), "{error}");
    });
}

/// Whether the driver is asked to start a kernel early, if it is marked so.
fn starts_early(driver: &stand_in::StandIn) -> bool {
    let mut owners = Owners::new(driver, &Context::new(0).unwrap());
    driver.fail("start_early", 0, cu::CUDA_ERROR_NOT_SUPPORTED);
    assert_eq!(owners.add_one(1), Ok(2));
    owners.increment = owners.increment.early();
    owners.add_one(1).is_err()
}

#[test]
fn only_marked_kernels_start_early_and_only_from_hopper_on() {
    stand_in::run_on_cards(
        &[60, 89, 90, 120],
        |_, _| {},
        |driver, arch| assert_eq!(starts_early(driver), arch >= 90),
    );
}

#[test]
fn no_kernel_starts_early_under_a_driver_whose_graphs_cannot_say_so() {
    stand_in::run(|driver| {
        driver.set_version(12, 2);
        assert!(!starts_early(driver));
    });
}

const _: () = {
    const fn shareable<T: Send + Sync>() {}
    shareable::<(Context, Owners, Module, Error, cuda_sys::nvrtc::Compiler)>();
    shareable::<(cuda_sys::cublaslt::Handle, cuda_sys::cublaslt::Plan)>();
    shareable::<(cuda_sys::cudnn::Handle, cuda_sys::cudnn::Plan)>();
};
