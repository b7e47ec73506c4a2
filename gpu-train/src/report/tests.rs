use std::process::Command;

use gpu_tensor::{ByteSize, DeviceBuilder, Event, Parameter, Purpose, Tag, Tensor};
use serde_json::Value;

use super::*;

const HOSTILE: &str = "</script><img src=x onerror=document.body.remove()><!-- {data} & \"é\"";
const BLOCK: usize = 4096;

fn ones(device: &Device) -> Tensor {
    Tensor::from_slice(&[0.01f32; BLOCK / 4], &[32, 32], device).unwrap()
}

/// Ten steps of a chain of products that does not fit its budget. Each leaks a block, on the line
/// that is returned.
fn leaky_run() -> (MemoryReport, u32) {
    leaky_run_on(Device::cpu().budget(ByteSize(32 * BLOCK)))
}

fn spilling() -> DeviceBuilder {
    Device::cpu().budget(ByteSize(8 * BLOCK)).host_budget(ByteSize(256 * BLOCK))
}

fn leaky_run_on(device: DeviceBuilder) -> (MemoryReport, u32) {
    let device = device.open().unwrap();
    let weight = Parameter::new(ones(&device)).unwrap();
    let (mut report, mut kept, mut line) = (MemoryReport::start(&device, HOSTILE), vec![], 0);
    for step in 0..10 {
        let layer = |x: Tensor, _| x.matmul(&weight.tensor())?.tanh();
        let output = (0..40).try_fold(ones(&device), layer).unwrap();
        output.sum(..).unwrap().backward().unwrap();
        drop(output);
        let (leak, here) = (Tensor::from_slice(&[0u8; BLOCK], &[BLOCK], &device), line!());
        kept.push(leak.unwrap());
        line = here;
        report.end_step(Some(step as f32));
    }
    (report, line)
}

fn total(items: &Value, pointer: &str) -> u64 {
    let values = items.as_array().unwrap().iter().map(|item| item.pointer(pointer).unwrap());
    values.map(|value| value.as_f64().unwrap() as u64).sum()
}

#[test]
fn the_accounts_agree_with_the_device() {
    let (mut report, _) = leaky_run();
    let (memory, activity) = (report.device.memory(), report.device.activity());
    let ledger = &report.data()["ledger"];
    assert_eq!(ledger["peak"]["live"], memory.peak_live);
    assert_eq!(ledger["now"]["live"], memory.live);
    assert_eq!(total(&ledger["sites"], "/at_peak/bytes"), memory.peak_live as u64);
    assert!(activity.evictions > 0);
    assert_eq!(total(&ledger["sites"], "/evicted/count"), activity.evictions);
    assert_eq!(total(&ledger["run"]["points"], "/evicted"), activity.evicted_bytes);
    assert_eq!(total(&ledger["run"]["points"], "/moved"), activity.moved_bytes);
    assert_eq!(total(&ledger["step_ends"]["points"], "/loss"), 45);
}

#[test]
fn a_leak_is_traced_to_its_line() {
    let (mut report, line) = leaky_run();
    let data = report.data();
    let sites = data["ledger"]["sites"].as_array().unwrap();
    let leaks: Vec<_> = sites.iter().filter(|site| site["growth"]["leaks"] == true).collect();
    assert_eq!(leaks.len(), 1);
    assert_eq!((&leaks[0]["file"], &leaks[0]["line"]), (&file!().into(), &line.into()));
    assert_eq!(leaks[0]["growth"]["last"], 10 * BLOCK);
    assert_eq!(data["ledger"]["recipes"]["leaks"], false);
}

#[test]
fn a_leak_that_spills_is_traced_on_the_host() {
    let (mut report, line) = leaky_run_on(spilling());
    let host = &report.data()["host"];
    assert_eq!(host["peak"]["live"], report.device.memory().host.unwrap().peak_live);
    let sites = host["sites"].as_array().unwrap();
    let leaks: Vec<_> = sites.iter().filter(|site| site["growth"]["leaks"] == true).collect();
    assert!(leaks.len() == 1 && leaks[0]["line"] == line, "{leaks:?}");
}

#[test]
fn a_sum_of_tracked_losses_shows_as_growing_graphs() {
    let device = Device::cpu().open().unwrap();
    let weight = Parameter::new(ones(&device)).unwrap();
    let (mut report, mut sum) = (MemoryReport::start(&device, ""), ones(&device));
    for _ in 0..10 {
        sum = (sum + weight.tensor().matmul(&weight.tensor()).unwrap()).unwrap();
        report.end_step(None);
    }
    assert_eq!(report.data()["ledger"]["recipes"]["leaks"], true);
}

/// A thousand steps of a thousand events, with one spike.
fn million_events() -> MemoryReport {
    let mut report = MemoryReport::start(&Device::cpu().open().unwrap(), "A million");
    let tag = Tag::here(Purpose::Activations).with_label(HOSTILE);
    for step in 1..=1000 {
        let bytes = if step == 777 { 512 } else { 256 };
        report.ledger.take(vec![Event::Allocated { offset: 0, bytes, tag }; 500]);
        report.ledger.take(vec![Event::Freed { offset: 0, bytes, tag }; 500]);
        report.end_step(Some(f32::NAN));
    }
    report
}

#[test]
fn a_million_events_make_a_small_page_that_keeps_the_peak() {
    let mut report = million_events();
    let ledger = &report.data()["ledger"];
    assert_eq!((&ledger["events"], &ledger["peak"]["step"]), (&1_000_000.into(), &777.into()));
    for series in ["run", "peak_step"] {
        let points = ledger[series]["points"].as_array().unwrap();
        assert_eq!(points.iter().filter_map(|point| point["live"].as_u64()).max(), Some(500 * 512));
    }
    let page = report.page();
    assert!(page.len() < 400_000 && !page.contains("<img"));
}

/// The page as headless Chromium leaves it, without its scripts.
fn rendered(report: &mut MemoryReport) -> String {
    use std::os::unix::fs::MetadataExt;
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("report.html");
    report.write(&page).unwrap();
    let mut browser = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    browser.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
    browser.args(["--disable-background-networking", "--disable-component-update"]);
    browser.args(["--disable-sync", "--enable-logging=stderr", "--dump-dom"]);
    // Chromium refuses to start its sandbox as root.
    browser.args((page.metadata().unwrap().uid() == 0).then_some("--no-sandbox"));
    browser.arg(format!("--user-data-dir={}", folder.path().join("profile").display()));
    let output = browser.arg(&page).output().expect("chromium on the PATH, or in CHROMIUM");
    let [dom, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && !log.contains(":CONSOLE"), "{log}");
    let body = dom.split_once("<main>").and_then(|(_, rest)| rest.split_once("</main>"));
    let body = body.expect("a body").0;
    assert!(!["<img", "NaN", "undefined"].iter().any(|fault| body.contains(fault)), "{body}");
    body.to_owned()
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_draws_the_page_and_keeps_names_as_text() {
    let as_text = HOSTILE.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let (mut report, line) = leaky_run();
    Tensor::from_slice(&[0u8; 40 * BLOCK], &[40 * BLOCK], &report.device).unwrap_err();
    let page = rendered(&mut report);
    let leak = format!("made at <code>{}:{line}</code>", file!());
    for part in [&as_text, &leak, "4.0 KiB a step", "no room for 160.0 KiB", "budget 128.0 KiB"] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert_eq!(page.matches("<svg").count(), 4);
    let page = rendered(&mut leaky_run_on(spilling()).0);
    assert!(page.contains("On the host") && page.contains(&leak) && !page.contains("hidden"));
    assert_eq!(page.matches("<svg").count(), 5);

    let page = rendered(&mut million_events());
    assert!(
        page.contains("Step 777") && page.contains("peak 250.0 KiB") && page.contains(&as_text)
    );
    let page = rendered(&mut MemoryReport::start(&Device::cpu().open().unwrap(), "Nothing"));
    assert!(page.contains("peak 0 B"));
}
