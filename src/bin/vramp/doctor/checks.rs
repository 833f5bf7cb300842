//! Each check tries the thing itself, in this process.

use std::process::Command;
use std::time::Instant;

use vramp::clients::region::RegionOptions;
use vramp::driver::{Client, Code, Ordinal};
use vramp::os::host_memory::Reading;
use vramp::process::Process;
use vramp::settings::{LOG, MAX_LOCKED, Mode, Settings, TRACE};
use vramp::size::{Bytes, GIB, MIB};

use super::finding::{Finding, Verdict};
use crate::failure::{Outcome, Status};
use crate::files::File;

const SAMPLE: usize = 64 * MIB;
/// Less than four lanes of PCIe 3 can do.
const SLOW_LINK: f64 = 3e9;
const LITTLE_HOST_MEMORY: usize = 4 * GIB;

/// A verdict with its detail.
type Trial = Outcome<(Verdict, String)>;

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    /// Says whether it did not fail.
    fn add(&mut self, check: &'static str, device: Option<Ordinal>, trial: Trial, advice: &'static str) -> bool {
        let (verdict, detail) = trial.unwrap_or_else(|failure| (Verdict::Failed, failure.message));
        let advice = matches!(verdict, Verdict::Warning | Verdict::Failed).then_some(advice);
        self.0.push(Finding { check, device: device.map(|device| device.0), verdict, detail, advice });
        verdict != Verdict::Failed
    }
}

fn works(detail: impl ToString) -> Trial {
    Ok((Verdict::Ok, detail.to_string()))
}

fn warning_if(is_poor: bool, detail: String) -> Trial {
    Ok((if is_poor { Verdict::Warning } else { Verdict::Ok }, detail))
}

fn require(holds: bool, otherwise: &str) -> Outcome {
    if holds { Ok(()) } else { Err(Status::Failed.because(otherwise)) }
}

pub fn run_all() -> Vec<Finding> {
    let mut found = Findings::default();
    found.add("library", None, try_library(), "`vramp run` cannot work. Correct that setting, or install vramp again.");
    found.add(
        "host memory",
        None,
        host_memory(),
        "Larger models will be read from disk in each pass. Free some, or raise the container's limit.",
    );

    let client = Client::open();
    let driver = client.as_ref().map_err(|error| error.clone().into()).and_then(describe_driver);
    let advice = "Install the GPU's driver, or give the container the GPU. `vramp demo` runs without one.";
    let (true, Ok(client)) = (found.add("driver", None, driver, advice), &client) else { return found.0 };

    let process = vramp::hooks::attach();
    let attached = process.clone().map_err(Into::into).and_then(|_| match Settings::from_environment().mode {
        Mode::Off => Ok((Verdict::Skipped, "VRAMP_MODE is off, so nothing is detoured".into())),
        _ => works("the driver's entry points are detoured"),
    });
    found.add(
        "hooks",
        None,
        attached,
        "Another tool may have patched the driver, or the system forbids it. Try without profilers and overlays.",
    );
    let Ok(process) = process else { return found.0 };
    process.prepare_for_trials();
    // The trials set a cap of their own.
    let _ = process.change_settings(&[("max_vram", "0")]);
    for device in client.devices() {
        let (gpu, on) = (Gpu { client, process, device }, Some(device));
        if found.add("device", on, gpu.start(), "Another program may have it to itself, or have filled it.") {
            found.add("host budget", on, gpu.host_budget(), "Little can be locked or spilled. Raise --max-host.");
            found.add("cap", on, gpu.try_cap(), "Unset VRAMP_MODE. If that is not it, report this output.");
            found.add(
                "mapping",
                on,
                gpu.try_mapping(),
                "The cap still works, but weights cannot be paged. A newer driver may help.",
            );
            found.add(
                "locking",
                on,
                gpu.try_locking(),
                "Weights will stream more slowly, through a buffer. Check VRAMP_MAX_LOCKED, --max-host and `ulimit -l`.",
            );
            found.add(
                "link",
                on,
                gpu.try_link(),
                "Streaming will be slow. Check the card's slot, and how many lanes it has.",
            );
        }
    }
    found.0
}

/// In another process, since this one has its own copy.
fn try_library() -> Trial {
    let (library, command) = (File::Library.find()?, std::env::current_exe()?);
    let mut run = Command::new(&command);
    run.args(["run", "--"]).arg(&command).arg("--version");
    let ran = run
        .env_remove(vramp::settings::DRIVER.variable)
        .env_remove(TRACE.variable)
        .env_remove(LOG.variable)
        .output()?;
    require(ran.stderr.is_empty(), String::from_utf8_lossy(&ran.stderr).trim())?;
    require(ran.status.success(), &format!("a program that it was loaded into ended with {}", ran.status))?;
    works(library.display())
}

fn host_memory() -> Trial {
    let reading = Reading::now();
    let in_container = (reading.in_container < reading.available).then_some(Bytes(reading.in_container));
    let container = in_container.map(|room| format!(", but the container's limit leaves {room}")).unwrap_or_default();
    warning_if(reading.room() < LITTLE_HOST_MEMORY, format!("{} is available{container}", Bytes(reading.available)))
}

fn describe_driver(client: &Client) -> Trial {
    let (count, kind) = (client.device_count()?, if client.is_simulated() { "the simulator of " } else { "" });
    require(count > 0, "the driver has no device")?;
    let (major, minor) = client.version()?;
    works(format!("{kind}{} {major}.{minor}; devices: {count}", client.backend))
}

struct Gpu<'a> {
    client: &'a Client,
    process: &'static Process,
    device: Ordinal,
}

impl Gpu<'_> {
    fn start(&self) -> Trial {
        self.client.use_device(self.device)?;
        let (name, memory) = (self.client.device_name(self.device)?, self.client.memory_info()?);
        let shared = if self.client.is_integrated(self.device) { ", shared with the host" } else { "" };
        let detail = format!("{name}, with {} free of {}{shared}", Bytes(memory.free), Bytes(memory.total));
        let needed = self.process.stats(self.device)?.headroom_bytes + 2 * SAMPLE;
        require(memory.free >= needed, &format!("{detail}; the trials need {}", Bytes(needed)))?;
        works(detail)
    }

    fn host_budget(&self) -> Trial {
        let budget = self.process.stats(self.device)?.max_host_bytes;
        if budget == 0 && Settings::from_environment().mode == Mode::Off {
            return Ok((Verdict::Skipped, "VRAMP_MODE is off".into()));
        }
        warning_if(budget < LITTLE_HOST_MEMORY / 4, format!("vramp may lock or fill {}", Bytes(budget)))
    }

    fn try_cap(&self) -> Trial {
        self.process.change_settings(&[("max_vram", &SAMPLE.to_string())])?;
        let outcomes =
            [SAMPLE / 2, 2 * SAMPLE].map(|size| self.client.alloc(size).and_then(|block| self.client.free(block)));
        self.process.change_settings(&[("max_vram", "0")])?;
        let [within, beyond] = outcomes;
        within?;
        let is_refused = beyond.is_err_and(|error| error.code == Code::OUT_OF_MEMORY);
        require(is_refused, "an allocation over the cap succeeded")?;
        works("allocations are counted, and one over the cap gets no device memory")
    }

    fn try_mapping(&self) -> Trial {
        let (process, written, mut read) = (self.process, *b"vramp doctor", [0; 12]);
        let region =
            process.regions.create(self.device, &RegionOptions { size: SAMPLE, ..RegionOptions::default() })?;
        require(process.regions.fault(region, 0, SAMPLE)?.is_some(), "the device has no room for the trial")?;
        let across_pages = process.regions.stats(region)?.base + SAMPLE / 2 - 6;
        self.client.upload(across_pages, &written).and_then(|()| self.client.download(across_pages, &mut read))?;
        process.regions.unpin(region, 0, SAMPLE, &[])?;
        let evicted = process.regions.evict(region, SAMPLE)?;
        process.regions.destroy(region)?;
        require(read == written && evicted == SAMPLE, "mapped memory did not keep its bytes, or could not be evicted")?;
        works("pages are mapped on demand, keep their bytes and are evicted")
    }

    fn try_locking(&self) -> Trial {
        let (process, limit) = (self.process, self.process.copies.transfers().lock_limit());
        if limit < SAMPLE {
            return warning_if(true, format!("{} allows only {}", MAX_LOCKED.variable, Bytes(limit)));
        }
        let (buffer, _) = process.host_buffers.create(SAMPLE, 0)?;
        let locked =
            process.host_buffers.resize(buffer, SAMPLE).and_then(|()| process.host_buffers.lock(buffer, 0, SAMPLE));
        process.host_buffers.destroy(buffer)?;
        match locked {
            Ok(()) => works("host memory is page-locked in place"),
            Err(error) => warning_if(true, format!("{} cannot be page-locked: {error}", Bytes(SAMPLE))),
        }
    }

    fn try_link(&self) -> Trial {
        let client = self.client;
        let (host, block, stream) =
            (client.create_staging_buffer(SAMPLE)?, client.alloc(SAMPLE)?, client.create_stream()?);
        let mut fastest = f64::MAX;
        for _ in 0..5 {
            let start = Instant::now();
            client.queue_upload(block, host.range(), stream).and_then(|()| client.finish(stream))?;
            fastest = fastest.min(start.elapsed().as_secs_f64());
        }
        client.free(block).and(client.destroy_stream(stream)).and(client.destroy_staging_buffer(host))?;
        if client.is_simulated() {
            return Ok((Verdict::Skipped, "copies from locked memory work; a simulator has no speed".into()));
        }
        let speed = SAMPLE as f64 / fastest;
        warning_if(speed < SLOW_LINK, format!("{:.1} GB/s from locked host memory", speed / 1e9))
    }
}
