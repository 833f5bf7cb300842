//! Variables that look like vramp's, and that nothing reads.

use std::fmt;

use super::{TABLE, text};

const PREFIX: &str = "VRAMP_";
/// How the names of the simulator's, the tests' and the scripts' variables go on.
const OTHER_READERS: [&str; 4] = ["SIM_", "TEST_", "BUILD_DIR", "CROSS_TOOLS"];
/// A name may be this many letters long for each slip in it. Any more slips, and VRAMP_HOME would be VRAMP_MODE.
const LETTERS_PER_SLIP: usize = 4;

pub struct Stray {
    name: String,
    resembles: Option<&'static str>,
}

impl Stray {
    /// Whether it is surely meant as a setting. Another may be the user's own, or another program's.
    pub fn is_misspelt(&self) -> bool {
        self.resembles.is_some() && has_prefix(&self.name)
    }
}

impl fmt::Display for Stray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the variable {:?} is not a setting; ", self.name)?;
        match self.resembles {
            Some(variable) => write!(f, "did you mean {variable}?"),
            None => f.write_str("`vramp run --help` lists them"),
        }
    }
}

fn has_prefix(name: &str) -> bool {
    name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX))
}

pub(super) fn stray(name: &str) -> Option<Stray> {
    let capitals = name.to_ascii_uppercase();
    // Windows ignores the case of a name.
    let as_read = if cfg!(windows) { &capitals } else { name };
    let is_read = TABLE.iter().any(|setting| setting.variable == as_read)
        || as_read.strip_prefix(PREFIX).is_some_and(|rest| OTHER_READERS.iter().any(|start| rest.starts_with(start)));
    // Every process passes each of its variables through here, so most must leave before the comparisons.
    if is_read || !["VRAM", "VRMA", "VARM"].iter().any(|part| capitals.contains(part)) {
        return None;
    }
    let allowed =
        |variable: &str| if has_prefix(name) { ((variable.len() - PREFIX.len()) / LETTERS_PER_SLIP).max(1) } else { 1 };
    let slips = TABLE.iter().map(|setting| (strsim::osa_distance(&capitals, setting.variable), setting.variable));
    let resembles = slips.filter(|(slips, variable)| *slips <= allowed(variable)).min().map(|(_, variable)| variable);
    (resembles.is_some() || has_prefix(name)).then(|| Stray { name: name.into(), resembles })
}

pub fn stray_variables() -> Vec<Stray> {
    let set = std::env::vars_os().filter(|(_, value)| !text::tidy(value).is_empty());
    set.filter_map(|(name, _)| stray(name.to_str()?)).collect()
}
