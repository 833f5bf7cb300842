use super::*;
use crate::size::{GIB, MIB, Size};

fn read(setting: &Setting, typed: &str) -> Settings {
    let (mut settings, mut inherited) = (Settings::default(), Settings::default());
    let passed_on = settings.set(setting, typed.as_ref()).unwrap_or_else(|error| panic!("{typed:?}: {error}"));
    if !passed_on.is_empty() {
        inherited.set(setting, &passed_on).unwrap();
    }
    assert_eq!(format!("{settings:?}"), format!("{inherited:?}"), "a child reads {typed:?} differently");
    settings
}

fn why_not(setting: &Setting, typed: &str) -> String {
    let mut settings = Settings::default();
    let error = settings.set(setting, typed.as_ref()).expect_err(typed);
    assert_eq!(format!("{settings:?}"), format!("{:?}", Settings::default()), "{typed:?} changed something");
    error.message
}

#[test]
fn switches_take_the_usual_words() {
    for on in ["1", "true", "True", "YES", "on", " on\r", "\"1\"", "'yes'\r\n", "\u{a0}y"] {
        assert!(read(&SPILL, on).spill, "{on:?}");
    }
    for off in ["0", "False", "no", "OFF", "disabled"] {
        assert!(!read(&WATCH, off).watch, "{off:?}");
    }
    for text in ["2", "ture", "8G", "\"1"] {
        assert!(why_not(&SPILL, text).contains("neither on nor off"));
    }
}

#[test]
fn caps_are_read_as_they_were_meant() {
    let cases = [
        ("\"8G\"\r", [Some(8), Some(8)]),
        ("\u{feff}8\u{a0}GiB,", [Some(8), Some(8)]),
        ("1=2G", [None, Some(2)]),
        ("8G, 1 = 20G", [Some(8), Some(20)]),
        ("1=20G,8G", [Some(8), Some(20)]),
        ("cuda:0=8G,GPU1=50%,", [Some(8), Some(5)]),
        ("0=0,1=2G", [Some(0), Some(2)]),
        ("8G,1=None", [Some(8), Some(0)]),
        ("1073741824,1=2G", [Some(1), Some(2)]),
        ("1=1073741824,2G", [Some(2), Some(1)]),
        ("Unlimited", [Some(0), Some(0)]),
    ];
    for (text, gibibytes) in cases {
        let caps = read(&MAX_VRAM, text).max_vram;
        let found = [0, 1].map(|device| caps.for_device(device).map(|size| size.of(10 * GIB)));
        assert_eq!(found, gibibytes.map(|count| count.map(|count| count * GIB)), "{text:?}");
    }
}

#[test]
fn a_cap_that_could_mean_two_things_is_refused_with_its_cause() {
    let cases = [
        ("0,1=2G", "as in 0=2G,1=2G"),
        ("0=8G, 1, 2=4G", "as in 1=4G,2=4G"),
        ("cuda:0,cuda:1=2G", "as in cuda:0=2G,cuda:1=2G"),
        ("1=2G,0", "a device or a size"),
        ("8G,4G", "as in 0=8G,1=4G"),
        ("8G,1=2G,4G", "two sizes"),
        ("1=0,5G", "0.5G"),
        ("0=8G 1=4G", "needs a comma"),
        ("0=8G;1=4G", "needs a comma"),
        ("0=8G,,1=4G", "a comma too many"),
        ("0:8G", "needs ="),
        ("0-1=8G", "not a device number"),
        ("0=1G,cuda:0=2G", "twice"),
        ("0=", "not a size"),
        (",", "not a size"),
    ];
    for (text, cause) in cases {
        let why = why_not(&MAX_VRAM, text);
        assert!(why.contains(cause), "{text:?}: {why}");
    }
}

#[test]
fn a_word_is_a_size_only_where_it_has_one_meaning() {
    assert_eq!(read(&HEADROOM, "none").headroom.for_device(0), Some(Size::Bytes(0)));
    assert_eq!(read(&MAX_HOST, "unlimited").max_host, Some(Size::Percent(100.0)));
    assert_eq!(read(&MAX_LOCKED, "0").max_locked, Some(Size::Bytes(0)));
    assert!(why_not(&HEADROOM, "unlimited").contains("not a size"));
    assert!(why_not(&MAX_HOST, "none").contains("no memory or no limit"));
    assert!(why_not(&MAX_LOCKED, "off").contains("no memory or no limit"));
    assert!(why_not(&MAX_HOST, "0=8G").contains("one size"));
}

#[test]
fn names_are_read_in_any_case() {
    assert_eq!(["Count", "false", "ON"].map(|text| read(&MODE, text).mode), [Mode::Count, Mode::Off, Mode::Arena]);
    let drivers = ["CUDA", "Hip\r", "ROCm", "auto"].map(|text| read(&DRIVER, text).driver);
    assert_eq!(drivers, [DriverChoice::Cuda, DriverChoice::Hip, DriverChoice::Hip, DriverChoice::Any]);
}

#[test]
fn simulated_devices_are_a_list_of_sizes() {
    assert_eq!(read(&SIMULATE, "8G, 512M").simulate.0, [8 * GIB, 512 * MIB]);
    assert!(read(&SIMULATE, "no").simulate.0.is_empty());
    assert!(why_not(&SIMULATE, "8,5G").contains("comma"));
}

#[test]
fn a_path_becomes_absolute_and_a_switch_is_no_path() {
    let (home, here) = (std::env::home_dir().unwrap(), std::env::current_dir().unwrap());
    assert_eq!(read(&STATS, "\"~/a b,on\"\r").stats.0, Some(home.join("a b,on")));
    assert_eq!(read(&STATS, "~draft").stats.0, Some(here.join("~draft")));
    assert_eq!(read(&TRACE, "0").trace.0, None);
    assert!(why_not(&TRACE, "1").contains("name a file"));
    assert!(why_not(&TRACE, "-").contains("/dev/stdout"));
}

#[test]
fn a_log_filter_lets_through_what_was_meant() {
    let logs = |text, level| read(&LOG, text).log.0.is_some_and(|filter| filter.would_enable("vramp::heap", &level));
    for text in ["DEBUG\r", "warn, vramp::heap=debug,", "vramp"] {
        assert!(logs(text, tracing::Level::DEBUG), "{text:?}");
    }
    assert!(logs("1", tracing::Level::INFO) && logs("warning", tracing::Level::WARN));
    assert!(!logs("false", tracing::Level::ERROR) && !logs("info", tracing::Level::DEBUG));
    for text in ["debgu", "vramp=loud"] {
        assert!(why_not(&LOG, text).contains("not a log filter"));
    }
}

#[test]
fn a_stray_variable_is_matched_to_the_setting_that_it_resembles() {
    let judged = |name| strays::stray(name).map(|stray| (stray.is_misspelt(), stray.to_string()));
    for name in ["VRAMP_MAX_VRAN", "VRAMP_MAXVRAM", "VRAMP_MAX_VRAM ", "VRAMP_MAX_VARM"] {
        assert!(judged(name).is_some_and(|(is_sure, why)| is_sure && why.ends_with("VRAMP_MAX_VRAM?")), "{name}");
    }
    for name in ["VRAMP_HOME", "VRAMP_CAP", "VRAM_MODE", "VRMAP_MAX_VRAM"] {
        assert!(judged(name).is_some_and(|(is_sure, _)| !is_sure), "{name}");
    }
    for name in ["VRAMP_MAX_VRAM", "VRAMP_SIM_LOG", "VRAMP_TEST_SEEDS", "MAX_VRAM", "PATH"] {
        assert_eq!(judged(name), None, "{name}");
    }
    assert_eq!(judged("vramp_spill").is_some(), !cfg!(windows));
}

#[test]
fn the_docs_have_each_row_of_the_table() {
    let plain = |cell: &str| {
        let without_targets = cell.split("](").enumerate().map(|(index, part)| match part.split_once(')') {
            Some((_, rest)) if index > 0 => rest,
            _ => part,
        });
        without_targets.collect::<String>().replace(['[', '`'], "").trim().to_owned()
    };
    let page = include_str!("../../docs/reference/command.md");
    let rows = page.lines().map(|line| line.split('|').map(plain).collect::<Vec<_>>());
    let documented: Vec<_> = rows
        .filter(|cells| cells.len() == 7 && cells[2].starts_with("VRAMP_"))
        .map(|cells| [cells[1].split(' ').next().unwrap(), &cells[2], &cells[3], &cells[5]].map(String::from))
        .collect();
    let row = |setting: &&Setting| {
        let flag = setting.flag.map(|flag| format!("--{flag}")).unwrap_or_default();
        let name = if setting.scope == Scope::AnyTime { setting.name } else { "" };
        [&flag, setting.variable, name, setting.default_text()].map(String::from)
    };
    assert_eq!(documented, TABLE.iter().map(row).collect::<Vec<_>>());
}
