//! Finds the files that come with the command.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;
use vramp::driver::Backend;
use vramp::os::{CUDA_LIBRARY, HIP_LIBRARIES, HIP_SIMULATOR_LIBRARY, SIMULATOR_LIBRARY, VRAMP_LIBRARY, launch};
use vramp::settings::{LIBRARY, Settings};

use crate::failure::{Outcome, Status};

const PACKAGE: &str = "vramp";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum File {
    Library,
    Header,
    Simulator,
    HipSimulator,
    /// The folder of the Python package.
    #[value(skip)]
    Package,
}

impl File {
    fn name(self) -> &'static str {
        match self {
            Self::Library => VRAMP_LIBRARY,
            Self::Header => "vramp.h",
            Self::Simulator => SIMULATOR_LIBRARY,
            Self::HipSimulator => HIP_SIMULATOR_LIBRARY,
            Self::Package => "compat/comfy_aimdo",
        }
    }

    /// A path from which a simulator answers to its driver's name.
    pub fn simulator_as(backend: Backend) -> Outcome<PathBuf> {
        let (file, name) = match backend {
            Backend::Cuda => (Self::Simulator, CUDA_LIBRARY),
            Backend::Hip => (Self::HipSimulator, HIP_LIBRARIES[0]),
        };
        Ok(launch::under_name(&file.find()?, name)?)
    }

    /// Its absolute path.
    pub fn find(self) -> Outcome<PathBuf> {
        let chosen = chosen_library()?;
        if let Some(library) = chosen.as_ref().filter(|_| self == Self::Library) {
            return Ok(library.clone());
        }
        let executable = std::env::current_exe()?;
        let home = executable.parent().unwrap_or(&executable);
        let mut folders = (chosen.iter().filter_map(|library| library.parent()))
            .chain([home])
            .map(PathBuf::from)
            .chain(installed_packages(home))
            .chain(home.parent().into_iter().flat_map(|prefix| ["lib", "include"].map(|name| prefix.join(name))))
            .chain(std::iter::once_with(|| package_according_to_python(home)).flatten());
        folders.find_map(|folder| self.find_with_libraries_in(&folder)).ok_or_else(|| {
            let (name, home, variable) = (self.name(), home.display(), LIBRARY.variable);
            Status::Failed.because(format!(
                "{name} is neither in {home} nor in the Python package; set {variable} to the library's path"
            ))
        })
    }

    fn find_with_libraries_in(self, folder: &Path) -> Option<PathBuf> {
        // From cargo's `target/[TRIPLE/]PROFILE`, `prebuilt` or an editable `python/vramp`, the source tree is above.
        let in_source_tree =
            folder.join("deps").is_dir() || folder.ends_with("python/vramp") || folder.ends_with("prebuilt");
        let climb = folder.ancestors().take(if in_source_tree { 4 } else { 1 });
        let in_sources = match self {
            Self::Header => Some("include"),
            Self::Package => Some("python/vramp"),
            Self::Library | Self::Simulator | Self::HipSimulator => None,
        };
        let mut places = [folder.into()].into_iter().chain(climb.filter_map(|above| Some(above.join(in_sources?))));
        match self {
            Self::Package => places.find(|place: &PathBuf| place.join(self.name()).is_dir()),
            _ => places.map(|place| place.join(self.name())).find(|path| path.is_file()),
        }
    }
}

fn chosen_library() -> Outcome<Option<PathBuf>> {
    let Some(path) = Settings::with_only(&LIBRARY)?.library.0 else { return Ok(None) };
    if !path.is_file() {
        return Err(Status::Failed.because(format!(
            "{} names {}, which is not a file",
            LIBRARY.variable,
            path.display()
        )));
    }
    Ok(Some(path))
}

/// Where pip puts the package when it puts the command in `scripts`. Another version's package does not count.
fn installed_packages(scripts: &Path) -> impl Iterator<Item = PathBuf> {
    let prefix = scripts.parent().unwrap_or(scripts);
    let pythons = ["lib", "lib64"]
        .into_iter()
        .flat_map(|lib| prefix.join(lib).read_dir().into_iter().flatten().flatten())
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
    pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.path().join(site)))
        .chain([prefix.into(), prefix.join("Lib/site-packages"), prefix.join("site-packages")])
        .filter(|site| site.join(format!("{PACKAGE}-{}.dist-info", env!("CARGO_PKG_VERSION"))).is_dir())
        .map(|site| site.join(PACKAGE))
}

pub fn python_beside(scripts: &Path) -> Option<PathBuf> {
    launch::PYTHON_NAMES.iter().map(|name| scripts.join(name)).find(|python| python.is_file())
}

/// Slower, but it also knows editable installs and unusual layouts.
fn package_according_to_python(scripts: &Path) -> Option<PathBuf> {
    let query = format!("import importlib.util as u; print(u.find_spec('{PACKAGE}').origin)");
    // Isolated, so that a package in the current folder is not taken for the installed one.
    let answer = Command::new(python_beside(scripts)?).args(["-I", "-X", "utf8", "-c", &query]).output().ok()?;
    let module = Path::new(str::from_utf8(&answer.stdout).ok()?.trim_end());
    module.parent().filter(|package| package.is_absolute()).map(PathBuf::from)
}

pub fn print_paths(only: Option<File>) -> Outcome {
    let mut out = std::io::stdout();
    if let Some(file) = only {
        return Ok(writeln!(out, "{}", file.find()?.display())?);
    }
    let mut outcome = Ok(());
    for (label, file) in [("library", File::Library), ("header", File::Header), ("simulator", File::Simulator)] {
        match file.find() {
            Ok(path) => writeln!(out, "{label:<10} {}", path.display())?,
            Err(failure) => outcome = outcome.and(Err(failure)),
        }
    }
    outcome
}
