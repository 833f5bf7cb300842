//! Hooks are never removed, so each test runs again in a child process of its own.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;
use std::time::Duration;

use super::simulator::{Simulator, is_hip};
use super::{GIB, Gpu, Host, TemporaryFile};

const CHILD_VARIABLE: &str = "VRAMP_TEST_CHILD";
/// Set to `real`, it moves the tests that need nothing of the simulator to the machine's GPU.
const DRIVER_VARIABLE: &str = "VRAMP_TEST_DRIVER";
/// The emulator that the tests run under, with its arguments.
const RUNNER_VARIABLE: &str = "VRAMP_TEST_RUNNER";
const HUNG_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Machine {
    variables: Vec<(&'static str, String)>,
    knobs: Vec<(&'static str, usize)>,
    host: Option<TemporaryFile>,
    needs_cuda: bool,
}

impl Machine {
    pub fn with_devices(sizes: &[usize]) -> Self {
        let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
        Self::default().variable("VRAMP_SIM_DEVICES", sizes.join(","))
    }

    pub fn capped(cap: usize) -> Self {
        Self::with_devices(&[64 * GIB]).variable("VRAMP_MAX_VRAM", cap)
    }

    pub fn variable(mut self, name: &'static str, value: impl ToString) -> Self {
        self.variables.push((name, value.to_string()));
        self
    }

    /// For what HIP lacks. In a run for HIP, the test gets the simulated CUDA driver instead.
    pub fn cuda(self) -> Self {
        Self { needs_cuda: true, ..self }
    }

    /// Sets a key of the simulator before vramp attaches.
    pub fn knob(mut self, key: &'static str, value: usize) -> Self {
        self.knobs.push((key, value));
        self
    }

    /// Lets `Host` say how much memory the host has. Until it does, there is no end to it.
    pub fn with_host(self) -> Self {
        let root = TemporaryFile::new();
        let machine = self.variable(Host::VARIABLE, root.display());
        Self { host: Some(root), ..machine }
    }

    pub fn simulate(self, test: impl FnOnce(&'static Gpu)) {
        self.isolate(true, test);
    }

    pub fn run(self, test: impl FnOnce(&'static Gpu)) {
        let is_real = std::env::var(DRIVER_VARIABLE).is_ok_and(|driver| driver == "real");
        let simulated = !is_real || (self.needs_cuda && is_hip());
        self.isolate(simulated, test);
    }

    fn isolate(self, simulated: bool, test: impl FnOnce(&'static Gpu)) {
        if std::env::var_os(CHILD_VARIABLE).is_none() {
            return self.start_child(simulated);
        }
        std::thread::spawn(|| {
            std::thread::sleep(HUNG_AFTER);
            eprintln!("the test hung");
            std::process::abort();
        });
        let simulator = simulated.then(Simulator::load);
        simulator.iter().for_each(|simulator| self.knobs.iter().for_each(|(key, value)| simulator.set(key, *value)));
        static GPU: OnceLock<Gpu> = OnceLock::new();
        let gpu = GPU.get_or_init(|| Gpu::attach(simulator));
        test(gpu);
        gpu.verify();
    }

    fn start_child(self, simulated: bool) {
        let name = std::thread::current().name().unwrap().to_owned();
        let runner = std::env::var(RUNNER_VARIABLE).unwrap_or_default();
        let mut words = runner.split_whitespace().map(PathBuf::from).chain([std::env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        command.args([&name, "--exact", "--nocapture"]).env(CHILD_VARIABLE, "1").env("VRAMP_SIM_LOG", "1");
        if self.needs_cuda && simulated {
            command.env(vramp::settings::DRIVER.variable, "cuda").env_remove(DRIVER_VARIABLE);
        } else if simulated && std::env::var_os(vramp::settings::DRIVER.variable).is_some() {
            // A path would lead vramp past the simulator, to the real driver.
            command.env(vramp::settings::DRIVER.variable, if is_hip() { "hip" } else { "cuda" });
        }
        // The watching thread's driver calls would take failures that a test aims at its own.
        let output =
            command.env("VRAMP_WATCH", if simulated { "0" } else { "1" }).envs(self.variables).output().unwrap();
        drop(self.host);
        let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && report.contains(" 1 passed"), "{}\n{report}", output.status);
    }
}
