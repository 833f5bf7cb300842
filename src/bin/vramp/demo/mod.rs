//! `vramp demo`: chooses a device, runs the model on it, and prints what happened.

mod model;

use std::io::{self, Write};
use std::process::Command;

use vramp::driver::{Backend, Client, Ordinal};
use vramp::os::{Library, launch};
use vramp::settings::DRIVER;
use vramp::size::{Bytes, MIB};

use crate::failure::{Outcome, Status};
use crate::files::File;
use model::{LAYER_SIZE, LAYERS, Model};

const DEVICE: Ordinal = Ordinal(0);
const CAP: usize = 256 * MIB;
const PASSES: usize = 7;
/// During this pass the program holds a plain allocation, which pushes weights out.
const CROWDED_PASS: usize = 4;
const CROWDING_SIZE: usize = 96 * MIB;

#[derive(clap::Args)]
pub struct Options {
    /// Use the simulated driver even if there is a GPU
    #[arg(long)]
    simulate: bool,
}

pub fn run(options: Options) -> Outcome {
    let mut out = io::stdout();
    if options.simulate && std::env::var_os(DRIVER.variable).is_some() {
        return start_again_simulated();
    }
    if options.simulate {
        Library::open(File::simulator_as(Backend::Cuda)?).map_err(|error| Status::Failed.because(error))?;
    }
    let client = match open_device() {
        Ok(client) => client,
        Err(failure) if options.simulate => return Err(failure),
        Err(failure) => {
            writeln!(out, "No GPU is usable ({}).", failure.message)?;
            // A driver that loaded but found no device would still answer to its name in this process.
            return start_again_simulated();
        }
    };
    if client.is_simulated() {
        writeln!(out, "Running on the simulated driver. The detours, the paging and the bytes are real.")?;
    } else {
        writeln!(out, "Running on {}.", client.device_name(DEVICE)?)?;
    }
    show_passes(&client, &mut out)
}

fn start_again_simulated() -> Outcome {
    let mut again = Command::new(std::env::current_exe()?);
    again.args(["demo", "--simulate"]).env_remove(DRIVER.variable);
    Err(Status::Failed.because(launch::become_program(&mut again, &[])))
}

fn open_device() -> Outcome<Client> {
    let client = Client::open()?;
    client.use_device(DEVICE)?;
    Ok(client)
}

fn show_passes(client: &Client, out: &mut impl Write) -> Outcome {
    let process = vramp::hooks::attach()?;
    process.change_settings(&[("max_vram", &CAP.to_string())])?;
    let mut model = Model::new(process, client, DEVICE)?;

    writeln!(out, "A {} model in {LAYERS} layers, under a cap of {}.\n", Bytes(LAYERS * LAYER_SIZE), Bytes(CAP))?;
    writeln!(out, "pass  kept  loaded  streamed  allocations replayed")?;
    for number in 1..=PASSES {
        let crowding = (number == CROWDED_PASS).then(|| client.alloc(CROWDING_SIZE)).transpose()?;
        let pass = model.run_pass()?;
        let replayed = format!("{} of {}", pass.replayed, pass.allocations);
        write!(out, "{number:>4}  {:>4}  {:>6}  {:>8}  {replayed:>20}", pass.kept, pass.loaded, pass.streamed)?;
        if let Some(address) = crowding {
            write!(out, "  (beside a cuMemAlloc of {})", Bytes(CROWDING_SIZE))?;
            client.free(address)?;
            model.take_memory_back()?;
        }
        writeln!(out)?;
    }

    let stats = process.stats(DEVICE)?;
    let (verified, peak, evicted) = (Bytes(model.verified_bytes), Bytes(stats.peak_held_bytes), stats.evicted_bytes);
    if stats.peak_held_bytes > CAP {
        return Err(Status::Failed.because(format!("the peak of {peak} is over the cap")));
    }
    writeln!(
        out,
        "\nA kept layer was still on the device, a loaded one was paged in, and a streamed one did not fit."
    )?;
    writeln!(out, "Verified {verified} of weights. Peak device memory {peak}; {} evicted.", Bytes(evicted))?;
    Ok(())
}
